"""Finding a job's own appends in a file to which others may have appended too.

A record has the size that the file had just before, so the bytes are there or a little later. They
are earlier only if another job's lines have been taken out since.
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


def appends_of(records: Iterable[Record]) -> list[Append]:
    found: list[Append] = []
    for record in records:
        if record.kind == Kind.APPENDED:
            found.append(Append(record.offset, record.size, record.data, record.check))
        elif record.kind == Kind.SHORTENED:
            places = (n for n in reversed(range(len(found))) if found[n].offset == record.offset)
            if (n := next(places, None)) is not None:
                found[n] = Append(record.offset, record.size, found[n].head[: record.size], None)
    return [append for append in found if append.size]


def locate(
    appends: Iterable[Append], read: Read, size: int, base: int | None
) -> list[tuple[int, int]] | None:
    """Their ranges, in order. `base` is where they begin at the earliest, if nothing before that
    has moved. None if they cannot be told.
    """
    taken: list[tuple[int, int]] = []
    drift = missing = 0

    def is_there(append: Append, at: int, expected: int) -> bool:
        index = bisect.bisect(taken, (at, size + 1))
        overlaps = index and taken[index - 1][1] > at
        if overlaps or (index < len(taken) and taken[index][0] < at + append.size):
            return False
        if not (base or 0) <= at < size:
            return False
        data = read(at, min(append.size, _CHECKED_BYTES))
        if at == expected and _is_unwritten(data, at, append.head):
            return True
        torn = len(data) < min(append.size, _CHECKED_BYTES)  # By a power cut.
        begins = data[: len(append.head)] == append.head[: len(data)]
        return begins and (torn or append.crc in (None, zlib.crc32(data)))

    for append in appends:
        expected = append.offset + drift
        if base is not None and expected >= size:
            continue  # It never reached the disk.
        places = _candidates(append.head, expected, read, size)
        if (at := next((at for at in places if is_there(append, at, expected)), None)) is None:
            missing += 1
            if base is None or missing > _MOST_MISSING:
                return None
            continue
        bisect.insort(taken, (at, min(size, at + append.size)))
        drift = min(0, at - append.offset)
    return taken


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
