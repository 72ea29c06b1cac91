"""Which of a job's processes would heed a signal, rather than die of it."""

import contextlib
import os
import signal
from dataclasses import dataclass

from reprise_agent.linux import processes
from reprise_agent.linux.native import STATUS_FD

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh")


@dataclass(frozen=True)
class Heeders:
    pids: list[int]
    """The topmost: their children have inherited the handler, or are theirs to tell."""

    shells: list[int]
    """Above those. They would go on to their next line."""


def find_init(status_pipe: int) -> int | None:
    """By the pipe on which it reports, since a restored init is not the shim's child."""
    wanted = os.readlink(f"/proc/self/fd/{status_pipe}")
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if (
                os.readlink(f"/proc/{pid}/fd/{STATUS_FD}") == wanted
                and _name(pid) == "reprise-init"
            ):
                return pid
    return None


def main_process_heeds(init: int, number: int) -> bool:
    return any(_heeds(pid, number) for pid in processes.children(init)[:1])


def heeders(parent: int, number: int) -> Heeders:
    found = Heeders([], [])
    for pid in processes.children(parent):
        if _heeds(pid, number):
            found.pids.append(pid)
            continue
        below = heeders(pid, number)
        found.pids.extend(below.pids)
        found.shells.extend(below.shells)
        if below.pids and _is_shell(pid):
            found.shells.append(pid)
    return found


def _heeds(pid: int, number: int) -> bool:
    status = processes.status(pid)
    caught, blocked = (int(status.get(key, ["0"])[0], 16) for key in ("SigCgt", "SigBlk"))
    if _is_shell(pid):
        # For the sake of an EXIT trap, bash catches every fatal signal, and then dies of it.
        return _has(caught, number) and not _has(caught, signal.SIGSYS)
    return _has(caught | blocked, number)  # Blocked: it has a thread in sigwait, as srun has.


def _has(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)


def _is_shell(pid: int) -> bool:
    """By its program, since a script runs under its own name."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
    except OSError:
        return False


def _name(pid: int) -> str:
    return " ".join(processes.status(pid).get("Name", []))
