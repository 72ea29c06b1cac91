"""Finding a job's own appends in a file to which others may have appended too.

A record has the size that the file had just before, so the bytes are there or a little later. They
are earlier only if another job's lines have been taken out since, or a file server has lost some.
"""

import bisect
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from reprise_agent.files.undo.records import Kind, Record

Read = Callable[[int, int], bytes]

_CHECKED_BYTES = 4096
_SECTOR = 512
_WINDOWS = (1 << 12, 1 << 18, 1 << 26)
_MOST_MISSING = 100
"""A call may be recorded and never made, but seldom."""


class Append(NamedTuple):
    offset: int
    size: int
    head: bytes
    crc: int | None
    failed: bool = False
    """NFS fails a write that it has taken, to tell of an earlier one. So it may be there."""


def appends_of(records: Iterable[Record]) -> list[Append]:
    found: list[Append] = []
    for record in records:
        if record.kind == Kind.APPENDED:
            found.append(Append(record.offset, record.size, record.data, record.check))
        elif record.kind == Kind.SHORTENED:
            places = (n for n in reversed(range(len(found))) if found[n].offset == record.offset)
            if (n := next(places, None)) is not None:
                part = Append(record.offset, record.size, found[n].head[: record.size], None)
                found[n] = part if part.size else found[n]._replace(failed=True)
    return [append for append in found if append.size]


def locate(
    appends: Iterable[Append], read: Read, size: int, base: int | None
) -> list[tuple[int, int]] | None:
    """Their ranges, in order. `base` is where they begin at the earliest, if nothing before that
    has moved. None if they cannot be told.
    """
    found = _Found(read, size, base or 0)
    failed: list[tuple[Append, list[int]]] = []
    drift = missing = lost = 0
    for append in appends:
        expected = append.offset + drift
        if append.failed:
            failed.append((append, [expected, expected - lost]))
            continue
        lost += append.size
        if base is not None and expected >= size:
            continue  # It never reached the disk.
        places = _candidates(append.head, expected, read, size)
        if (at := found.take(append, places, expected)) is None:
            missing += 1
            if base is None or missing > _MOST_MISSING:
                return None
            continue
        drift, lost = min(0, at - append.offset), 0
    for append, either in failed:  # Last, since the job may have written the same again.
        found.take(append, either, either[0])
    return found.ranges


class _Found:
    def __init__(self, read: Read, size: int, base: int) -> None:
        self.ranges: list[tuple[int, int]] = []
        self._read, self._size, self._base = read, size, base

    def take(self, append: Append, places: Iterable[int], expected: int) -> int | None:
        """At the first of the places where it is."""
        at = next((at for at in places if self._is_there(append, at, expected)), None)
        if at is not None:
            bisect.insort(self.ranges, (at, min(self._size, at + append.size)))
        return at

    def _is_there(self, append: Append, at: int, expected: int) -> bool:
        taken = self.ranges
        index = bisect.bisect(taken, (at, self._size + 1))
        overlaps = index and taken[index - 1][1] > at
        if overlaps or (index < len(taken) and taken[index][0] < at + append.size):
            return False
        if not self._base <= at < self._size:
            return False
        data = self._read(at, min(append.size, _CHECKED_BYTES))
        if at == expected and _is_unwritten(data, at, append.head):
            return True
        torn = len(data) < min(append.size, _CHECKED_BYTES)  # By a power cut.
        begins = data[: len(append.head)] == append.head[: len(data)]
        return begins and (torn or append.crc in (None, zlib.crc32(data)))


def _is_unwritten(data: bytes, at: int, head: bytes) -> bool:
    """After a power cut a file can have its new size, with zeros for sectors that were lost."""
    cuts = [0, *range(-at % _SECTOR or _SECTOR, len(data), _SECTOR), len(data)]
    written = [(start, end) for start, end in pairwise(cuts) if any(data[start:end])]
    agrees = all(data[start:end].startswith(head[start:end]) for start, end in written)
    return agrees and len(written) < len(cuts) - 1


def _candidates(head: bytes, expected: int, read: Read, size: int) -> Iterator[int]:
    """The nearest first, and later ones before earlier ones."""
    yield expected
    middle = min(max(0, expected), size)
    for window in _WINDOWS:
        start = max(0, middle - window)
        data = read(start, middle - start + window)
        at = middle - start - 1
        while (at := data.find(head, at + 1)) >= 0:
            yield start + at
        at = middle - start
        while at > 0 and (at := data.rfind(head, 0, at - 1 + len(head))) >= 0:
            yield start + at
        if not start and middle + window >= size:
            return
