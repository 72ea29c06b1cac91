"""A file's contents at some earlier time, as pieces of the files that there are now."""

import bisect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from reprise_proto.v1.undo_pb2 import Patch

HOLE = b""


class Piece(NamedTuple):
    size: int
    source: bytes
    offset: int = 0


class Contents:
    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self._pieces = [piece for piece in pieces if piece.size]
        self._starts = [0, *itertools.accumulate(piece.size for piece in self._pieces)]
        self.size = self._starts[-1]

    def resized(self, size: int) -> "Contents":
        return Contents(self._between(0, size))

    def overlaid(self, layers: Iterable[tuple[int, Piece]]) -> "Contents":
        """With pieces at offsets. Where they overlap, the first counts."""
        taken: list[tuple[int, Piece]] = []
        for start, piece in layers:
            at, end = start, start + piece.size
            index = max(0, bisect.bisect(taken, start, key=lambda item: item[0]) - 1)
            while at < end:
                other, there = taken[index] if index < len(taken) else (end, Piece(0, HOLE))
                if at < (free := min(other, end)):
                    part = Piece(free - at, piece.source, piece.offset + at - start)
                    taken.insert(index, (at, part))
                    index += 1
                at, index = max(at, other + there.size), index + 1
        pieces: list[Piece] = []
        at = 0
        for start, piece in taken:
            pieces += [*self._between(at, start), piece]
            at = start + piece.size
        return Contents([*pieces, *self._between(at, self.size)])

    def without(self, ranges: Iterable[tuple[int, int]]) -> "Contents":
        """They are in order, and apart."""
        pieces: list[Piece] = []
        at = 0
        for start, end in [*ranges, (self.size, self.size)]:
            pieces += self._between(at, start)
            at = end
        return Contents(pieces)

    def read(self, start: int, size: int, descriptor: Callable[[bytes], int]) -> bytes:
        return b"".join(
            os.pread(descriptor(piece.source), piece.size, piece.offset)
            if piece.source
            else bytes(piece.size)
            for piece in self._between(start, min(start + size, self.size))
        )

    def extents(self, file: bytes) -> Iterator[Patch.Extent]:
        """Those that `file` does not have in their place already."""
        for at, (size, source, offset) in zip(self._starts, self._pieces, strict=False):
            if (source, offset) != (file, at):
                yield Patch.Extent(offset=at, size=size, source=source, source_offset=offset)

    def _between(self, start: int, end: int) -> Iterator[Piece]:
        """Past its end there is a hole."""
        index = bisect.bisect(self._starts, start) - 1
        while start < min(end, self.size):
            piece, skipped = self._pieces[index], start - self._starts[index]
            size = min(piece.size - skipped, end - start)
            yield Piece(size, piece.source, piece.offset + skipped)
            start, index = start + size, index + 1
        if start < end:
            yield Piece(end - start, HOLE)
