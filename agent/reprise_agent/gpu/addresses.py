"""The addresses at which a checkpointed process had its devices.

The driver reserves most of them, and at the restore maps over whatever is there. Nothing tells
whether it will come back to one that it left free. So memory that a thread has put there is noted
before the restore, and looked for after it.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence

from reprise_agent.gpu.holders import find_holders
from reprise_agent.linux.freezer import Frozen
from reprise_core.linux import maps, processes
from reprise_proto.errors import RepriseError

Ranges = Sequence[Sequence[int]]
"""Starts and ends, in order."""


def without(ranges: Ranges, others: Ranges) -> Iterator[tuple[int, int]]:
    cuts = iter(others)
    cut = next(cuts, None)
    for start, end in ranges:
        at = start
        while cut and cut[0] < end:
            if at < cut[0]:
                yield at, cut[0]
            at = max(at, cut[1])
            if cut[1] > end:
                break
            cut = next(cuts, None)
        if at < end:
            yield at, end


def devices(pid: int) -> Ranges:
    return [each for holder in find_holders([pid]) for each in holder.ranges]


def exposed(pid: int, ranges: Ranges, *, frozen: bool) -> Ranges:
    """The parts that the driver does not hold. While the threads are frozen, only it can map."""
    held = [(start, end) for start, end, reserved in _layout(pid) if reserved or frozen]
    return [*without(ranges, held)]


def occupied(pid: int, ranges: Ranges) -> Ranges:
    """The parts that hold memory, and neither a device nor a reservation."""
    if not ranges:
        return []
    mapped = [(start, end) for start, end, reserved in _layout(pid) if not reserved]
    return [*without(_within(ranges, mapped), devices(pid))]


@contextlib.contextmanager
def guarded(
    ranges: Mapping[int, Ranges], threads: Frozen, error: Callable[[int], RepriseError]
) -> Iterator[None]:
    """Wraps a restore. Raises the `error` of a pid whose memory it overwrote, or well may have."""
    before = {pid: found for pid in ranges if (found := occupied(pid, ranges[pid]))}
    if before and not threads.held:  # They would use it before anybody could look.
        raise error(min(before))
    try:
        yield
    finally:
        damaged = [
            pid
            for pid in before
            if _within(before[pid], devices(pid)) or (not threads.held and processes.is_dying(pid))
        ]
        for pid in damaged:  # Until it is ended.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        if damaged:
            raise error(damaged[0])


def _within(ranges: Ranges, others: Ranges) -> Ranges:
    return [*without(ranges, [*without(ranges, others)])]


def _layout(pid: int) -> list[tuple[int, int, bool]]:
    with contextlib.suppress(*processes.GONE):
        return maps.layout(pid)
    return []
