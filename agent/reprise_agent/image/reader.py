"""Reads one checkpoint, and yields no byte that it has not authenticated.

Streams never wait for each other, since CRIU may leave any of them unread for as long as it
likes. Reading ahead uses whatever shared buffers are free; a stream that gets none reads one
chunk at a time into memory of its own. Small streams lie side by side, and are read together.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Self

from reprise_agent.image.buffers import BUFFER_SIZE, BufferPool, aligned_buffer
from reprise_agent.image.chunks import LARGEST_CHUNK, Chunk, chunks_of, unknown_feature
from reprise_agent.image.coding import Decoder, name_of
from reprise_agent.image.cutting import ZEROS
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.keys import too_new
from reprise_agent.image.manifest import DAMAGED, PACKS, load_manifest, load_part, manifest_path
from reprise_agent.store.background import Background
from reprise_agent.store.protocol import ALIGNMENT, LOAN, Missing
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part

_BUFFERS = 8
_AHEAD = 6
_WIDEST_GAP = 256 << 10
"""Reading over this much costs less than another request."""
_SMALL, _WINDOW, _WINDOWS = 64 << 10, 512 << 10, 16


class Reader:
    """Streams are those of one part. Each may be read from a thread of its own."""

    def __init__(self, folder: JobFolder, sequence: int, index: int = 0) -> None:
        self.manifest = load_manifest(folder, sequence)
        """With that part first."""
        self.part_names = [list(part.names) for part in self.manifest.parts]
        if index:
            own = load_part(folder, self.manifest.parts[index])
            del self.manifest.parts[:]
            self.manifest.parts.append(own)
        self._folder = folder
        self._origin = folder.shown(manifest_path(sequence))
        self._streams = {stream.name: stream for stream in self.manifest.parts[0].streams}
        self._pool = BufferPool(_BUFFERS)
        self._window = lru_cache(_WINDOWS)(self._read_window)
        for stream in (stream for part in self.manifest.parts for stream in part.streams):
            if feature := unknown_feature(stream.index):
                raise too_new(self._origin, feature)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()
        self._window.cache_clear()

    def has(self, name: str) -> bool:
        return name in self._streams

    def names(self) -> list[str]:
        return list(self._streams)

    def size(self, name: str) -> int:
        return self._stream(name).size

    def read(self, name: str) -> Iterator[memoryview]:
        """A stream's chunks. Each is valid only until the next is asked for.

        One that lies in an mmap may be lent to a pipe: its pages outlast `LOAN` more bytes.
        """
        return self._read(self.manifest.parts[0], self._stream(name))

    def chunks(self, name: str) -> Iterator[Chunk]:
        return chunks_of(self._stream(name).index)

    def read_listed(self, index: bytes) -> Iterator[memoryview]:
        """As `read`, for some of a stream's chunks."""
        size = sum(chunk.length for chunk in chunks_of(index))
        return self._read(self.manifest.parts[0], Part.Stream(size=size, index=index))

    def fetcher(self) -> Callable[[Sequence[Chunk]], Iterator[memoryview]]:
        """For one thread, to read any of `runs_of`.

        Each chunk takes the memory of the one before, which is still in the processor's cache.
        """
        buffer, decoder = aligned_buffer(BUFFER_SIZE + LARGEST_CHUNK), Decoder(self._folder.keys)
        return lambda run: self._decoded(self.manifest.parts[0], run, buffer, decoder, kept=False)

    def read_bytes(self, name: str) -> bytes:
        """A whole stream, for those known to be small."""
        return b"".join(map(bytes, self.read(name)))

    def verify(self, report: Callable[[int], object] = lambda _: None) -> int:
        """Authenticate every byte of every part, and return their number."""
        checked = 0
        for part in (load_part(self._folder, listed) for listed in self.manifest.parts):
            for stream in part.streams:
                for chunk, view in zip(
                    chunks_of(stream.index), self._read(part, stream), strict=True
                ):
                    if not chunk.is_zeros and name_of(view, self._folder.keys) != chunk.id:
                        raise self._damaged(part.packs[chunk.pack].name, "a chunk decodes wrongly")
                    checked += len(view)
                    report(checked)
            for pack in part.packs:
                if self._get(pack.name, pack.size - 1, memoryview(bytearray(2))) != 1:
                    raise self._damaged(pack.name, "its size has changed")
        return checked

    def _stream(self, name: str) -> Part.Stream:
        if name not in self._streams:
            raise RepriseError(f"{self._origin} lists no {name}.", cause=Cause.NOT_FOUND)
        return self._streams[name]

    def _read(self, part: Part, stream: Part.Stream) -> Iterator[memoryview]:
        if stream.size <= _SMALL:
            yield from (self._fetch_small(part, chunk) for chunk in chunks_of(stream.index))
            return
        runs = runs_of(chunks_of(stream.index), kept=True)
        run = next(runs, None)
        ahead: deque[tuple[memoryview, Background[list[memoryview]]]] = deque()
        lent: list[memoryview] = []
        try:
            while run or ahead:
                while run and len(ahead) < _AHEAD and (buffer := self._pool.take(wait=False)):
                    ahead.append((buffer, Background(partial(self._fetch, part, run, buffer))))
                    run = next(runs, None)
                if ahead:
                    views = ahead[0][1].result()
                    displaces = sum(map(len, views)) >= LOAN
                    for view in views:
                        yield view
                        view.release()  # Whoever kept it gets an error, not another chunk's bytes.
                    if lent:
                        self._pool.give_back(lent.pop(), reusable=displaces)
                    lent.append(ahead.popleft()[0])
                elif run:
                    for chunk in run:
                        own = aligned_buffer(chunk.stored_length + 2 * ALIGNMENT + chunk.length)
                        yield from self._fetch(part, [chunk], own)
                    run = next(runs, None)
        finally:
            # A pipe may still hold it, or a fetch write to it.
            for buffer in (*lent, *(buffer for buffer, _ in ahead)):
                self._pool.give_back(buffer, reusable=False)

    def _fetch(self, part: Part, run: Sequence[Chunk], buffer: memoryview) -> list[memoryview]:
        return list(self._decoded(part, run, buffer, Decoder(self._folder.keys), kept=True))

    def _decoded(
        self, part: Part, run: Sequence[Chunk], buffer: memoryview, decoder: Decoder, *, kept: bool
    ) -> Iterator[memoryview]:
        stored = [chunk for chunk in run if not chunk.is_zeros]
        if not stored:
            yield from map(_zeros, run)
            return
        pack = part.packs[stored[0].pack].name
        first, end = _start(stored[0]), _end(stored[-1])
        span = end - first + -end % ALIGNMENT
        count = self._get(pack, first, buffer[:span])
        spare = buffer[span:]
        for chunk in run:
            if chunk.is_zeros:
                yield _zeros(chunk)
                continue
            data = buffer[chunk.offset - first : min(_end(chunk) - first, count)]
            yield self._decode(decoder, pack, chunk, data, spare)
            spare = spare[chunk.length :] if kept and chunk.needs_room else spare

    def _fetch_small(self, part: Part, chunk: Chunk) -> memoryview:
        if chunk.is_zeros:
            return _zeros(chunk)
        pack, (window, start) = part.packs[chunk.pack].name, divmod(chunk.offset, _WINDOW)
        data = bytearray(self._window(pack, window)[start : start + chunk.stored_length])
        spare = memoryview(bytearray(chunk.length))
        return self._decode(Decoder(self._folder.keys), pack, chunk, memoryview(data), spare)

    def _read_window(self, pack: str, window: int) -> memoryview:
        buffer = aligned_buffer(_WINDOW + _SMALL + ALIGNMENT)
        return buffer[: self._get(pack, window * _WINDOW, buffer)]

    def _decode(
        self, decoder: Decoder, pack: str, chunk: Chunk, data: memoryview, spare: memoryview
    ) -> memoryview:
        if len(data) < chunk.stored_length:
            raise self._damaged(pack, "it is cut short")
        if (plain := decoder.decode(chunk, data, spare)) is None:
            raise self._damaged(pack, f"the chunk at byte {chunk.offset} was altered")
        return plain

    def _get(self, pack: str, offset: int, into: memoryview) -> int:
        try:
            return self._folder.store.get(self._folder.key(PACKS + pack), offset, into)
        except Missing:
            raise self._folder.damaged(PACKS + pack, "it is missing") from None

    def _damaged(self, pack: str, how: str) -> RepriseError:
        """Leaves a mark, or the job's next checkpoint would share the damage."""
        with suppress(RepriseError):
            self._folder.store.create(self._folder.key(PACKS + pack + DAMAGED), b"")
        return self._folder.damaged(PACKS + pack, how)


def _zeros(chunk: Chunk) -> memoryview:
    return memoryview(ZEROS)[: chunk.length]


def _start(chunk: Chunk) -> int:
    """Of a read that can skip the page cache."""
    return chunk.offset - chunk.offset % ALIGNMENT


def _end(chunk: Chunk) -> int:
    return chunk.offset + chunk.stored_length


def runs_of(chunks: Iterable[Chunk], *, kept: bool) -> Iterator[list[Chunk]]:
    """Chunks in order, grouped for one read into one buffer, where they may be `kept` decoded."""
    run: list[Chunk] = []
    last: Chunk | None = None
    first = unpacked = 0
    for chunk in chunks:
        if not chunk.is_zeros:
            more = chunk.length if kept and chunk.needs_room else 0
            if last and not (
                chunk.pack == last.pack
                and 0 <= chunk.offset - _end(last) <= _WIDEST_GAP
                and _end(chunk) - first + unpacked + more <= BUFFER_SIZE - ALIGNMENT
            ):
                yield run
                run, last = [], None
            if last is None:
                first, unpacked = _start(chunk), 0
            last, unpacked = chunk, unpacked + more
        run.append(chunk)
    if run:
        yield run
