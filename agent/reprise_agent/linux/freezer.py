"""Holding some threads of a process still, while others work.

The tracer is a thread of its own. When it ends the kernel lets every thread go, with any signal
that was on its way, and so it does when this process is killed.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Set

from reprise_core.linux import processes, syscalls

_STOP_SECONDS = 5.0
"""A thread that waits for a file server does not stop."""


class Frozen:
    def __init__(self, pids: Sequence[int], spared: Set[int], then: Callable[[int], None]) -> None:
        self.held = False
        """All of them have stopped, and none has been let go."""
        self._ready, self._over = threading.Event(), threading.Event()
        self._tracer = threading.Thread(target=self._trace, args=(pids, spared, then), daemon=True)
        self._tracer.start()
        self._ready.wait()

    def thaw(self) -> None:
        self.held = False
        self._over.set()
        self._tracer.join()
        while os.path.exists(f"/proc/self/task/{self._tracer.native_id}"):
            time.sleep(0.001)

    def _trace(self, pids: Sequence[int], spared: Set[int], then: Callable[[int], None]) -> None:
        try:
            with contextlib.suppress(PermissionError):  # Another tracer has them.
                self.held = _stop(pids, spared)
            for pid in pids:
                then(pid)
        finally:
            self._ready.set()
        self._over.wait()


@contextlib.contextmanager
def frozen(
    pids: Sequence[int], spared: Set[int], then: Callable[[int], None] = lambda pid: None
) -> Iterator[Frozen]:
    """`then` is called for each process, by its tracer."""
    threads = Frozen(pids, spared, then)
    try:
        yield threads
    finally:
        threads.thaw()


def _stop(pids: Sequence[int], spared: Set[int]) -> bool:
    seized, deadline = {*spared}, time.monotonic() + _STOP_SECONDS
    while time.monotonic() < deadline:
        # In this order, since only a thread that runs can have started another.
        at_rest = not any(map(_runs, seized - spared))
        new = {thread for pid in pids for thread in processes.threads(pid)} - seized
        if at_rest and not new:
            return True
        for thread in new:
            try:
                syscalls.seize_and_interrupt(thread)
            except (ProcessLookupError, PermissionError):
                if _runs(thread):
                    raise
        seized |= new
        time.sleep(0.0005)
    return False


def _runs(thread: int) -> bool:
    stat = processes.stat(thread)
    return stat is not None and stat.state not in "tZX" and not stat.is_exiting
