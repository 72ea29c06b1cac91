"""A thread that waits for its `vfork` child to call `exec` cannot be frozen until it has."""

import contextlib
import platform
import time
from pathlib import Path

from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError

_EXEC_SECONDS = 5
_VFORK, _CLONES = ("58", ("56", "435")) if platform.machine() == "x86_64" else ("", ("220", "435"))


def await_execs(init: Process) -> None:
    """A build starts such children all the time, so only one that stays counts."""
    waiting, deadline = _waiting(init), time.monotonic() + _EXEC_SECONDS
    while waiting and time.monotonic() < deadline:
        time.sleep(0.01)
        waiting &= _waiting(init)
    for pid, _, _ in waiting:
        raise RepriseError(
            f"{processes.describe(pid)} waits for a child of `vfork` that has not called `exec`.",
            "It can be saved once that child has. If it never does, have the program use `fork`.",
        )


def _waiting(init: Process) -> set[tuple[int, int, str]]:
    """With each thread, its children so far."""
    found = set()
    for pid in init.tree():
        for thread in processes.threads(pid):
            if (stat := processes.stat(thread)) and stat.state == "D":
                folder = Path(f"/proc/{pid}/task/{thread}")
                with contextlib.suppress(OSError):
                    if (folder / "syscall").read_text().partition(" ")[0] in (_VFORK, *_CLONES):
                        found.add((pid, thread, (folder / "children").read_text()))
    return found
