"""A Slurm cluster, as an ordinary user can drill it.

The eviction is `scontrol requeuehold`, which ends a job as a preemption with no grace time does.
The hold is the moment at which a job's nodes can be changed.
"""

import fnmatch
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from reprise_core.settings import Settings
from reprise_drill import job, runs
from reprise_drill.kinds import Node, few, kernel_series
from reprise_drill.matrix import Sighting, State
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import JobName
from reprise_shim.reporter import Reporter
from reprise_shim.slurm import hostlist
from reprise_shim.slurm.commands import Commands
from reprise_shim.slurm.placement import gpu_types

_MINUTES = 10
_CLEARING_SECONDS = 120
_OF_THE_CALLER = ("SLURM_CONF", "SLURM_CONF_SERVER")
_USABLE = ("idle", "mixed", "allocated", "completing", "planned")
_LIVE = ("RUNNING", "CONFIGURING", "COMPLETING", "SUSPENDED", "REQUEUED", "SIGNALING")
_NOT_YET_KNOWN = ("BeginTime", "Cleaning")


class Slurm:
    poll_seconds = 2.0

    def __init__(self, settings: Settings, say: Reporter) -> None:
        self._settings = settings
        self._say = say
        variables = {os.fsdecode(k): os.fsdecode(v) for k, v in runs.environment().items()}
        self._command = Commands(
            {k: v for k, v in variables.items() if k in _OF_THE_CALLER or k[:6] != "SLURM_"}
        )
        self._name = f"reprise-drill-{secrets.token_hex(4)}"
        self._folder = Path(self._name).absolute()
        self._partitions: dict[str, list[str]] = {}
        self._megabytes = job.megabytes(settings.with_gpu)
        self._ids: dict[int, str] = {}
        self._seen: dict[str, list[str]] = {}

    def named(self) -> list[str]:
        return hostlist.names(self._settings.nodes or "")

    def nodes(self) -> list[Node]:
        rows = self._command("sinfo", "--noheader", "--Node", "--format=%N|%P|%T|%c|%m|%G|%f")
        table = [row.split("|", 6) for row in rows.splitlines()]
        self._choose_partitions([(name, partition) for name, partition, *_ in table])
        chosen = {name for members in self._partitions.values() for name in members}
        if left_out := sorted({name for name, *_ in table} - chosen):
            self._say(f"leaving out {few(left_out)}: --partition names other partitions.")
        systems, found = self._systems(), {}
        for name, _, state, cpus, megabytes, gres, features in table:
            if name in chosen and (",gpu:" in f",{gres}" or not self._settings.with_gpu):
                # Where a site does not count memory, its nodes seem to have 1 MB.
                self._megabytes = min(self._megabytes, int(megabytes))
                architecture, kernel = systems.get(name, ("", ""))
                traits = [kernel, *self._features(features), *sorted(gpu_types(gres))]
                traits += [] if self._settings.node_kinds else [f"{cpus} CPUs"]
                # A mark after the state tells of power saving, or that the node does not answer.
                usable = state.rstrip("~#%!+-") in _USABLE
                trouble = "" if usable else state.replace("*", " and not responding")
                found[name] = Node(name, architecture, tuple(filter(None, traits)), trouble)
        return list(found.values())

    def submit(self, number: int, nodes: Sequence[str]) -> None:
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            self._output(number).touch()  # NFS would remember that it is missing.
        except OSError as error:
            raise RepriseError(
                f"cannot write in {self._folder.parent}: {error.strerror}.",
                "Run the drill in a folder of yours that the nodes share.",
            ) from None
        name = JobName(name=f"{self._name}-{number}", store=self._settings.store_location)
        command = [*runs.BUILT_IN, *job.cluster_job_arguments(self._settings.with_gpu)]
        words = runs.wrapped(self._settings, name, command, "--expire=1d")
        partition, excluded = self._place(nodes)
        options = [f"--job-name={self._name}", f"--partition={partition}", f"--time={_MINUTES}"]
        options += [f"--chdir={self._folder}", f"--output={number}", f"--error={number}"]
        options += ["--nodes=1", "--ntasks=1", f"--mem={self._megabytes}M"]
        options += ["--requeue", "--open-mode=append"]
        options += ["--gres=gpu:1"] if self._settings.with_gpu else []
        options += [f"--exclude={excluded}"] if excluded else []
        script = f"#!/bin/sh\nexec {shlex.join(words)}\n"
        answer = self._command("sbatch", "--parsable", *options, script=script)
        self._ids[number] = answer.split()[-1].partition(";")[0]

    def look(self) -> None:
        rows = self._ours("--states=all", "--format=%i|%T|%N|%r").splitlines()
        self._seen = {fields[0]: fields[1:] for fields in (row.split("|", 3) for row in rows)}

    def sighting(self, number: int) -> Sighting:
        state, node, reason = self._seen.get(self._ids[number], ("forgotten", "", ""))
        try:
            output = self._output(number).read_text(errors="replace")
        except OSError as error:
            raise RepriseError(f"cannot read the job's output: {error.strerror}.") from None
        if state == "REQUEUE_HOLD" or (state == "PENDING" and "requeued in held" in reason.lower()):
            return Sighting(State.PARKED, reason, node, output)
        if state == "PENDING":
            waiting = State.ACTIVE if reason in _NOT_YET_KNOWN else State.QUEUED
            return Sighting(waiting, f"Slurm says {reason}.", node, output)
        why = f"Slurm says {state}."
        if state not in _LIVE and not output:
            why += f" It wrote nothing: the nodes may not share {self._folder.parent}."
        return Sighting(State.ACTIVE if state in _LIVE else State.ENDED, why, node, output)

    def evict(self, number: int) -> None:
        self._command("scontrol", "requeuehold", self._ids[number])

    def send(self, number: int, nodes: Sequence[str]) -> None:
        partition, excluded = self._place(nodes)
        changes = (
            f"JobId={self._ids[number]}",
            f"Partition={partition}",
            f"ExcNodeList={excluded}",
        )
        self._command("scontrol", "update", *changes)
        self._command("scontrol", "release", self._ids[number])

    def cancel(self, number: int) -> None:
        self._command("scancel", self._ids[number])

    def clear(self) -> None:
        if not self._folder.exists():
            return
        deadline = time.monotonic() + _CLEARING_SECONDS
        try:
            while ids := self._ours("--format=%i").split():
                if time.monotonic() > deadline:
                    raise RepriseError(f"Slurm has not ended the jobs {few(ids)}.")
                self._command("scancel", "--quiet", f"--user={os.getuid()}", f"--name={self._name}")
                time.sleep(1)
        except RepriseError as error:
            self._say(f"{error.what}\nRun: scancel --name={self._name}")
        runs.remove(self._settings, [f"{self._name}-{n}" for n in self._ids], self._say)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ours(self, *options: str) -> str:
        own = (f"--user={os.getuid()}", f"--name={self._name}")
        return self._command("squeue", "--noheader", "--all", *own, *options)

    def _output(self, number: int) -> Path:
        return self._folder / str(number)

    def _choose_partitions(self, memberships: list[tuple[str, str]]) -> None:
        """Not all by default: a job in one of a high tier would preempt real work."""
        members: dict[str, list[str]] = {}
        for node, partition in memberships:
            members.setdefault(partition.removesuffix("*"), []).append(node)
        usual = [p.removesuffix("*") for _, p in memberships if p.endswith("*")][:1]
        wanted = self._settings.partition or usual
        if not wanted or set(wanted) - set(members):
            unknown = next((name for name in wanted if name not in members), None)
            raise RepriseError(
                f"Slurm shows no partition {unknown!r}."
                if unknown
                else "no partition is the default.",
                f"Give --partition some of {', '.join(members)}.",
                Cause.INVALID_ARGUMENT,
            )
        self._partitions = {name: members[name] for name in wanted}

    def _systems(self) -> dict[str, tuple[str, str]]:
        """Each node's architecture and kernel, which `sinfo` does not show. Empty if it is off."""
        found = {}
        for line in self._command("scontrol", "--oneliner", "show", "nodes").splitlines():
            words = (word.partition("=") for word in reversed(line.replace("=Linux ", "=").split()))
            fields = {key: value for key, _, value in words}
            kernel = kernel_series(fields.get("OS", ""))
            found[fields.get("NodeName", "")] = (fields.get("Arch", ""), kernel)
        return found

    def _features(self, listed: str) -> list[str]:
        features = set(listed.split(",")) - {"(null)"}
        patterns = self._settings.node_kinds or ("*",)
        return sorted({name for pattern in patterns for name in fnmatch.filter(features, pattern)})

    def _place(self, nodes: Sequence[str]) -> tuple[str, str]:
        """The first partition that has any of `nodes`, and its others, as a short list."""
        partition = next(name for name, has in self._partitions.items() if set(has) & set(nodes))
        if not (others := sorted(set(self._partitions[partition]) - set(nodes))):
            return partition, ""
        (listed := self._folder / "nodes").write_text("\n".join([*others, ""]))
        return partition, self._command("scontrol", "show", "hostlistsorted", str(listed)).strip()
