"""The copies of files that a checkpoint holds. Holes take no room and no time."""

import itertools
import os
from collections.abc import Iterable, Iterator

from reprise_agent.files.view import View, blocks, shown
from reprise_agent.image.reader import Reader
from reprise_agent.image.writer import Writer
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles

STREAM = "reprise-files"
Pieces = Iterable[tuple[int, memoryview]]
"""Each at its offset, and valid only until the next."""

_LEAST_HOLES = 64 << 10


def saved_files(reader: Reader) -> SavedFiles:
    return SavedFiles.FromString(reader.read_bytes(STREAM))


def add_copy(view: View, writer: Writer, file: SavedFile, fd: int) -> None:
    ranges = list(view.data_ranges(fd, 0, file.size))
    if (size := sum(end - start for start, end in ranges)) + _LEAST_HOLES > file.size:
        writer.add_file(file.stream, fd, file.size)
        return
    file.extents.SetInParent()
    file.extents.bounds.extend(itertools.chain.from_iterable(ranges))

    def data() -> Iterator[bytes]:
        for start, end in ranges:
            yield from blocks(fd, start, end)
        what = f"{shown(file.path)} became shorter while it was being copied."
        raise RepriseError(what, "Stop whatever changes it from outside the job.", Cause.ABORTED)

    writer.add_pieces(file.stream, size, data())


def pieces(reader: Reader, file: SavedFile) -> Pieces:
    bounds = iter(file.extents.bounds if file.HasField("extents") else (0, file.size))
    at = end = 0
    for chunk in reader.read(file.stream) if file.stream else ():
        rest = chunk
        while rest:
            at, end = (next(bounds), next(bounds)) if at == end else (at, end)
            piece, rest = rest[: end - at], rest[end - at :]
            yield at, piece
            at += len(piece)


def write_pieces(view: View, fd: int, content: Pieces, size: int) -> None:
    """Into an empty file."""
    for at, piece in content:
        view.write(fd, at, [piece])
    view.do(os.ftruncate, fd, size)


def differences(
    view: View, fd: int, content: Pieces, size: int
) -> Iterator[tuple[int, int, bytes]]:
    """Where the first `size` bytes are not those, and what belongs there: nothing for a hole."""
    end = 0
    for at, piece in itertools.chain(content, [(size, memoryview(b""))]):
        for first, last in view.data_ranges(fd, end, at):
            if any(block.strip(b"\0") for block in blocks(fd, first, last)):
                yield first, last, b""
        end = at + len(piece)
        if os.pread(fd, len(piece), at) != (data := bytes(piece)):
            yield at, end, data
