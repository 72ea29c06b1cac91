"""Keeping a job's pids from meaning another process while root acts on them.

The job's user may kill any at any moment. A tracee's id is not given out again until its tracer has
waited for it.
"""

import contextlib
from collections.abc import Iterator

from reprise_agent.linux.entry import namespace
from reprise_agent.linux.freezer import frozen
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import Again

KILLED = "the job was killed while it was being restored."


def by_inner_pid(init: Process) -> dict[int, Process]:
    """Of a job that has a PID namespace of its own. Zombies are left out."""
    own, found = namespace(init.pid, "pid"), {}
    for process in filter(None, map(Process.find, init.tree())):
        with contextlib.suppress(OSError):
            if namespace(process.pid, "pid") == own:
                found[processes.inner_pid(process.pid)] = process
    confirm(init, *found.values())
    return found


def confirm(*known: Process) -> None:
    if not all(process.alive() for process in known):
        raise Again(KILLED)


@contextlib.contextmanager
def pinned(known: list[Process]) -> Iterator[None]:
    pids = [process.pid for process in known]
    others = {thread for pid in pids for thread in processes.threads(pid)} - {*pids}
    with frozen(pids, others) as leaders:
        confirm(*known)
        if not leaders.held:
            raise Again("the job could not be held while it was being restored.")
        yield
