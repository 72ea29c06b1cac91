"""Looking, once a second, for what keeps CRIU waiting."""

import time
from collections.abc import Callable

from reprise_agent.linux import cgroups
from reprise_core.linux import processes
from reprise_core.linux.processes import Process

LOOK_SECONDS = 1.0


class Watch:
    """CRIU can wait for ever for a process that is killed in its hands. It waits for a suspended
    job too, and does not hang then.
    """

    def __init__(self, root: Process, find_killed: Callable[[], set[int]] = set) -> None:
        """`find_killed` adds to the dead that CRIU still traces."""
        self.killed: set[int] = set()
        self.looks_suspended = 0
        self._root, self._find_killed = root, find_killed
        self._looked, self._dead = time.monotonic(), set[int]()

    def look(self) -> None:
        if time.monotonic() - self._looked > LOOK_SECONDS:
            dead = {p for p in self._root.tree() if not Process.find(p) and processes.tracer(p)}
            dead |= self._find_killed()
            self.killed, self._dead, self._looked = dead & self._dead, dead, time.monotonic()
            self.looks_suspended += cgroups.is_frozen(self._root.pid)
