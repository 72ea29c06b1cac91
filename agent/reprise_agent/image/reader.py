"""Reads one checkpoint, and yields no byte that it has not authenticated.

Streams never wait for each other, since CRIU may leave any of them unread for as long as it
likes. Reading ahead uses whatever shared buffers are free; a stream that gets none reads one
chunk at a time into memory of its own.
"""

import hmac
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

from blake3 import blake3

from reprise_agent.image.buffers import BUFFER_SIZE, BufferPool, aligned_buffer
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.keys import too_new
from reprise_agent.image.manifest import (
    PACKS,
    PLAIN,
    Chunk,
    chunks_of,
    load_manifest,
    manifest_path,
)
from reprise_agent.store.background import Background
from reprise_agent.store.protocol import Missing
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part

_BUFFERS = 10
_AHEAD = 4


class Reader:
    """Streams are those of the first part. Each may be read from a thread of its own."""

    def __init__(self, folder: JobFolder, sequence: int) -> None:
        self.manifest = load_manifest(folder, sequence)
        self._folder = folder
        self._origin = folder.shown(manifest_path(sequence))
        self._streams = {stream.name: stream for stream in self.manifest.parts[0].streams}
        self._pool = BufferPool(_BUFFERS)
        self._refuse_unknown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def has(self, name: str) -> bool:
        return name in self._streams

    def names(self) -> list[str]:
        return list(self._streams)

    def size(self, name: str) -> int:
        return self._stream(name).size

    def read(self, name: str) -> Iterator[memoryview]:
        """A stream's chunks. Each is valid only until the next is asked for: copy, never splice."""
        return self._read(self.manifest.parts[0], self._stream(name))

    def read_bytes(self, name: str) -> bytes:
        """A whole stream, for those known to be small."""
        return b"".join(map(bytes, self.read(name)))

    def verify(self) -> int:
        """Authenticate every byte of every part, and return their number."""
        checked = 0
        for part in self.manifest.parts:
            for stream in part.streams:
                checked += sum(map(len, self._read(part, stream)))
            for pack in part.packs:
                if self._get(PACKS + pack.name, pack.size - 1, memoryview(bytearray(2))) != 1:
                    raise self._folder.damaged(PACKS + pack.name, "its size has changed")
        return checked

    def _stream(self, name: str) -> Part.Stream:
        if name not in self._streams:
            raise RepriseError(f"{self._origin} lists no {name}.", cause=Cause.NOT_FOUND)
        return self._streams[name]

    def _refuse_unknown(self) -> None:
        for stream in (stream for part in self.manifest.parts for stream in part.streams):
            for chunk in chunks_of(stream.index):
                if chunk.codec != PLAIN:
                    raise too_new(self._origin, f"codec {chunk.codec}")
                if chunk.cipher != PLAIN:
                    raise too_new(self._origin, f"cipher {chunk.cipher}")

    def _read(self, part: Part, stream: Part.Stream) -> Iterator[memoryview]:
        runs = _runs(stream.index)
        run = next(runs, None)
        ahead: deque[tuple[memoryview, Background[list[memoryview]]]] = deque()
        try:
            while run or ahead:
                while run and len(ahead) < _AHEAD and (buffer := self._spare(stream)):
                    ahead.append((buffer, Background(partial(self._fetch, part, run, buffer))))
                    run = next(runs, None)
                if ahead:
                    for view in ahead[0][1].result():
                        yield view
                        view.release()  # Whoever kept it gets an error, not another chunk's bytes.
                    self._pool.give_back(ahead.popleft()[0])
                elif run:
                    for chunk in run:
                        yield from self._fetch(part, [chunk], aligned_buffer(chunk.stored_length))
                    run = next(runs, None)
        finally:
            for buffer, _ in ahead:
                self._pool.give_back(buffer, reusable=False)  # A fetch may still write to it.

    def _spare(self, stream: Part.Stream) -> memoryview | None:
        return self._pool.take(wait=False) if stream.size > BUFFER_SIZE else None

    def _fetch(self, part: Part, run: Sequence[Chunk], buffer: memoryview) -> list[memoryview]:
        path, first = PACKS + part.packs[run[0].pack].name, run[0].offset
        span = buffer[: run[-1].offset + run[-1].stored_length - first]
        if self._get(path, first, span) < len(span):
            raise self._folder.damaged(path, "it is cut short")
        views = [span[chunk.offset - first :][: chunk.stored_length] for chunk in run]
        for chunk, view in zip(run, views, strict=True):
            if not hmac.compare_digest(blake3(view, key=self._folder.keys.hash).digest(), chunk.id):
                raise self._folder.damaged(path, f"the chunk at byte {chunk.offset} was altered")
        return views

    def _get(self, path: str, offset: int, into: memoryview) -> int:
        try:
            return self._folder.store.get(self._folder.key(path), offset, into)
        except Missing:
            raise self._folder.damaged(path, "it is missing") from None


def _runs(index: bytes) -> Iterator[list[Chunk]]:
    """Chunks in order, grouped where one read into one buffer can fetch them."""
    run: list[Chunk] = []
    for chunk in chunks_of(index):
        if run and (
            (chunk.pack, chunk.offset) != (run[-1].pack, run[-1].offset + run[-1].stored_length)
            or chunk.offset + chunk.stored_length - run[0].offset > BUFFER_SIZE
        ):
            yield run
            run = []
        run.append(chunk)
    if run:
        yield run
