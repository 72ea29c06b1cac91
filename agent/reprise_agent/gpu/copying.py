"""The two calls that move GPU memory, and the evidence that they have.

The driver unmaps each range of a device and then reserves it, in two steps, and at the restore maps
over whatever is there. So the other threads of the process are frozen meanwhile: memory that one
mapped in between would be lost without a word.

No answer is believed by itself. After a caller was killed, some drivers answer each call with the
result of the one before.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from pathlib import Path

from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.driver import Code, CudaState, Driver, DriverReply
from reprise_agent.gpu.holders import find_holders
from reprise_agent.linux.freezer import Frozen
from reprise_core.linux import processes

Freeze = Callable[[Sequence[int], Set[int]], AbstractContextManager[Frozen]]
"""Of the threads of those processes, but for some."""

_QUESTIONS = 4
"""Enough to catch up with the callers that one checkpoint can kill."""
_BLOCKED_SECONDS = 1.0


@contextlib.contextmanager
def copying(
    freeze: Freeze, restore_threads: Mapping[int, int], seconds: float
) -> Iterator[tuple[Frozen, Deadline]]:
    """`restore_threads` are by pid. A copy is not given up while its memory moves."""
    known = {pid: thread for pid, thread in restore_threads.items() if thread}
    with freeze([*known], {*known.values()}) as frozen:
        yield frozen, Deadline(seconds, _Watch(restore_threads, frozen).look)


def states(
    driver: Driver, pids: Iterable[int], wanted: CudaState, deadline: Deadline
) -> dict[int, DriverReply]:
    """The last answer of each process that will not say that it is in that state."""
    doubtful = dict.fromkeys(pids, DriverReply(Code.NOT_CALLED))
    for _ in range(_QUESTIONS):
        asked = [pid for pid, reply in doubtful.items() if reply.code != Code.HUNG]
        for pid, reply in driver.call("state", asked, deadline).items():
            doubtful[pid] = reply
            if reply.ok and reply.value == wanted:
                del doubtful[pid]
    return doubtful


def on_gpu(pids: Iterable[int]) -> set[int]:
    """Those that have a device mapped, as every CUDA process has unless it is checkpointed."""
    return {holder.pid for holder in find_holders(pids) if holder.mapped_bytes}


class _Watch:
    def __init__(self, restore_threads: Mapping[int, int], frozen: Frozen) -> None:
        self._threads = restore_threads
        self._frozen = frozen
        self._sizes: list[int] = []
        self._waits: dict[int, tuple[object, float]] = {}

    def look(self) -> object:
        """The extremes of their memory, which cannot move for ever."""
        if self._frozen.held and any(map(self._waits_for_lock, self._threads.values())):
            self._frozen.thaw()  # A frozen thread has it: malloc's, say.
        size = processes.resident_bytes([*self._threads])
        self._sizes = [min([size, *self._sizes]), max([size, *self._sizes])]
        return self._sizes

    def _waits_for_lock(self, thread: int) -> bool:
        with contextlib.suppress(*processes.GONE):
            switches = processes.status(thread).get("voluntary_ctxt_switches")
            if self._waits.setdefault(thread, (switches, time.monotonic()))[0] != switches:
                self._waits[thread] = switches, time.monotonic()
            if time.monotonic() - self._waits[thread][1] > _BLOCKED_SECONDS:
                return "futex" in Path(f"/proc/{thread}/wchan").read_text()
        return False
