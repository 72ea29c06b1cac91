"""What an `srun` command line asks for."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reprise_proto.errors import RepriseError
from reprise_shim.slurm.words import Grammar

_SHORT = {
    "n": "ntasks",
    "c": "cpus-per-task",
    "N": "nodes",
    "G": "gpus",
    "O": "overcommit",
    "i": "input",
    "o": "output",
    "e": "error",
    "l": "label",
    "D": "chdir",
    "t": "time",
    "K": "kill-on-bad-exit",
    "J": "job-name",
    "w": "nodelist",
    "x": "exclude",
    "r": "relative",
    "m": "distribution",
    "h": "help",
    "V": "version",
}
# They choose among cores, or only concern an allocation.
_HARMLESS_SHORT = "AbBCEHIkLpqQsSTuvWX"
_HARMLESS_SWITCHES = (
    *("contiguous", "disable-status", "exact", "exclusive", "immediate", "nice", "no-kill"),
    *("oversubscribe", "preserve-env", "propagate", "quiet", "quit-on-interrupt", "spread-job"),
    *("external-launcher", "unbuffered", "use-min-nodes", "verbose", "whole"),
)
_HARMLESS = (
    *("account", "accel-bind", "acctg-freq", "comment", "constraint", "core-spec", "cpu-bind"),
    *("cores-per-socket", "cpu_bind", "cpu-freq", "cpus-per-gpu"),
    *("extra-node-info", "gpu-bind", "gpu-freq", "gres-flags", "hint", "mail-type", "mail-user"),
    *("mem", "mem-bind", "mem-per-cpu", "mem-per-gpu", "mincpus", "ntasks-per-core"),
    *("ntasks-per-socket", "partition", "profile", "qos", "reservation", "resv-ports"),
    *("signal", "slurmd-debug", "sockets-per-node", "threads", "threads-per-core", "time-min"),
    *("begin", "deadline", "licenses", "msg-timeout", "network", "prefer", "priority", "switches"),
    *("thread-spec", "tmp", "tres-bind", "wait", "wckey"),
)
_SLURMS_ALONE = (
    *("bcast", "container", "dependency", "epilog", "gpus-per-socket", "het-group", "multi-prog"),
    *("nodefile", "ntasks-per-gpu", "prolog", "pty", "task-epilog", "task-prolog", "test-only"),
    *("tres-per-task", "x11"),
)
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_HONOURED = [
    *_SHORT.values(),
    *("ntasks-per-node", "overlap", "export", "gres", "gpus-per-node", "gpus-per-task", "mpi"),
    *("open-mode", "jobid", "usage"),
]
_OTHERWISE = "Leave it out, or submit with `reprise sbatch --notify`."
_SRUN = Grammar(
    switches="EhHlOQsuvVXZ",
    optional="IkK",
    long_switches=[
        *_HARMLESS_SWITCHES,
        *("help", "kill-on-bad-exit", "label", "multi-prog", "overcommit", "overlap", "pty"),
        *("usage", "version"),
    ],
)


@dataclass(frozen=True)
class Step:
    command: list[str]
    options: Mapping[str, str]
    """By their long names. A switch has an empty value."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Step":
        given, command = _SRUN.split(words)
        options = {}
        for option in given:
            if option.words[0].startswith("--"):
                options[_spelled_out(option.name)] = option.value or ""
            elif option.name in _SHORT:
                options[_SHORT[option.name]] = option.value or ""
            elif option.name not in _HARMLESS_SHORT:
                raise _unknown(option.words[0])
        return cls(command, options)

    def is_for_slurm(self, variables: Mapping[str, str]) -> bool:
        """It starts nothing in this job."""
        own = variables.get("SLURM_JOB_ID")
        asks = (
            self.options.keys() & {"help", "usage", "version"} or self.options.get("mpi") == "list"
        )
        return bool(asks) or self.options.get("jobid", own) != own

    def node_range(self) -> tuple[int, int]:
        """The least and the most. 0 if it is not given."""
        least = self._count("nodes")
        return least, max(least, whole(self.options.get("nodes", "").partition("-")[2]))

    def tasks(self, variables: Mapping[str, str], nodes: int, of: int) -> int:
        """If it may use `nodes` of the job's `of`."""
        by_node, in_job = nodes * self.tasks_per_node(variables), variables.get("SLURM_NTASKS", "")
        if by_node and ("ntasks-per-node" in self.options or nodes < of):
            return self._count("ntasks") or by_node
        return self._count("ntasks") or whole(in_job) or by_node or nodes

    def tasks_per_node(self, variables: Mapping[str, str]) -> int:
        """0 if it is left open."""
        return self._count("ntasks-per-node") or whole(variables.get("SLURM_NTASKS_PER_NODE", ""))

    def cpus_per_task(self, variables: Mapping[str, str]) -> int:
        return self._count("cpus-per-task") or whole(variables.get("SLURM_CPUS_PER_TASK", "")) or 1

    def cpus(self, variables: Mapping[str, str], tasks: int, present: int) -> int:
        """How many it must wait for on one node."""
        if self.options.keys() & {"overlap", "overcommit"} or "SLURM_OVERLAP" in variables:
            return 0
        if (wanted := tasks * (self._count("cpus-per-task") or 1)) > present:
            raise RepriseError(f"it asks for {wanted} CPUs on a node that has {present}.")
        return min(present, tasks * self.cpus_per_task(variables))

    def gpus(self, tasks: int, nodes: int) -> int | None:
        """For `tasks` on one of `nodes`. None if it shares all of the job's."""
        if "gpus-per-task" in self.options:
            return tasks * self._count("gpus-per-task")
        for name, among in (("gpus-per-node", 1), ("gpus", nodes)):
            if name in self.options:
                return math.ceil(self._count(name) / among)
        if self.options.get("gres") == "none":
            return 0
        for entry in self.options.get("gres", "").split(","):
            if entry.removeprefix("gres/").partition(":")[0] == "gpu":
                count = entry.rpartition(":")[2]
                return int(count) if count.isdecimal() else 1
        return None

    def seconds(self) -> int | None:
        """Its own time limit."""
        text = self.options.get("time", "0")
        if text.lower() in ("infinite", "unlimited", "-1"):
            return None
        if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", text):
            raise RepriseError(f"--time cannot be {text!r}.")
        days, dash, clock = text.rpartition("-")
        parts = list(map(int, clock.split(":")))
        units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(map(int.__mul__, parts, units)) or None

    def _count(self, name: str) -> int:
        """0 if it is not given. A GPU's type may come first, and the rest of a range after."""
        found = re.fullmatch(r"(?:[^:]+:)?([0-9]{1,9})(?:-[0-9]+)?", self.options.get(name, "0"))
        if not found:
            raise RepriseError(f"--{name} cannot be {self.options[name]!r}.")
        return int(found[1])


def unsupported(what: str, cure: str = _OTHERWISE) -> RepriseError:
    return RepriseError(
        f"{what} needs Slurm's own srun, whose tasks cannot be checkpointed with the script.", cure
    )


def _unknown(option: str, near: Sequence[str] = ()) -> RepriseError:
    guess = f"Did you mean {' or '.join(f'--{name}' for name in sorted(near))}?"
    plugins = f"If it is Slurm's or a plugin's, it needs Slurm's own srun. {_OTHERWISE}"
    return RepriseError(f"there is no option {option} here.", guess if near else plugins)


def _spelled_out(name: str) -> str:
    known = {*_HONOURED, *_HARMLESS, *_HARMLESS_SWITCHES, *_SLURMS_ALONE, *_ALIASES}
    matches = [name] if name in known else [each for each in known if each.startswith(name)]
    if len(matches) != 1:
        raise _unknown(f"--{name}", matches or difflib.get_close_matches(name, known, 1, 0.8))
    if matches[0] in _SLURMS_ALONE:
        raise unsupported(f"--{matches[0]}")
    return _ALIASES.get(matches[0], matches[0])


def whole(text: str) -> int:
    return int(text) if text.isdecimal() else 0
