"""Which of a job's processes would handle a signal, rather than die of it."""

import contextlib
import os
import signal
from collections.abc import Set
from dataclasses import dataclass, field

from reprise_core.linux import processes
from reprise_core.linux.native import STATUS_FD
from reprise_core.linux.processes import Process

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh")
# These handle a signal by ending their ranks, at once or soon.
_MPI_LAUNCHERS = ("orterun", "orted", "prte", "prted", "mpiexec.hydra", "hydra_pmi_proxy")
_TORCH_LAUNCHERS = frozenset({"torchrun", "torch.distributed.run", "torch.distributed.launch"})


@dataclass(frozen=True)
class SignalTargets:
    pids: list[int] = field(default_factory=list)
    """The topmost: their children have inherited the handler, or are theirs to tell."""

    shells: list[int] = field(default_factory=list)
    """Above those. They would go on to their next line."""

    steps: list[int] = field(default_factory=list)
    """The scheduler's step launchers, whose tasks are not its children."""

    def warn(self, number: int) -> list[Process]:
        """Returns those that are to exit."""
        warned = [process for pid in self.pids if (process := Process.find(pid))]
        # A script must not take that exit for the end of a stage, and go on to the next.
        send(self.shells, signal.SIGSTOP)
        send(self.pids, number)
        return warned


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def find_init(status_pipe: int) -> int | None:
    """By the pipe on which it reports, since a restored init is not the shim's child."""
    wanted = os.readlink(f"/proc/self/fd/{status_pipe}")
    for pid in processes.everyone():
        with contextlib.suppress(OSError):
            if (
                os.readlink(f"/proc/{pid}/fd/{STATUS_FD}") == wanted
                and processes.name(pid) == "reprise-init"
            ):
                return pid
    return None


def main_process_handles(init: int, number: int) -> bool:
    return any(_handles(pid, number) for pid in processes.children(init)[:1])


def find(roots: list[int], number: int, step_launchers: Set[str]) -> SignalTargets:
    """Among these processes and their descendants."""
    found = SignalTargets()
    for pid in roots:
        if processes.program(pid) in step_launchers:
            found.steps.append(pid)
        elif _handles(pid, number) and not _is_launcher(pid):
            found.pids.append(pid)
        else:
            below = find(processes.children(pid), number, step_launchers)
            found.pids.extend(below.pids)
            found.shells.extend(below.shells)
            found.steps.extend(below.steps)
            if (below.pids or below.steps) and processes.program(pid) in _SHELLS:
                found.shells.append(pid)
    return found


def _handles(pid: int, number: int) -> bool:
    status = processes.status(pid)
    caught, blocked = (int(status.get(key, ["0"])[0], 16) for key in ("SigCgt", "SigBlk"))
    if processes.program(pid) in _SHELLS:
        # For the sake of an EXIT trap, bash catches every fatal signal, and then dies of it.
        return _has(caught, number) and not _has(caught, signal.SIGSYS)
    return _has(caught | blocked, number)  # Blocked: it has a thread in sigwait.


def _has(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)


def _is_launcher(pid: int) -> bool:
    words = [os.path.basename(os.fsdecode(word)) for word in processes.command(pid)[1][:4]]
    return processes.program(pid) in _MPI_LAUNCHERS or not _TORCH_LAUNCHERS.isdisjoint(words)
