"""The stages from a filled buffer to a pack, each in threads of its own.

    cut -> encoders: hash, drop what is known, compress, encrypt -> outbox -> lanes -> store
              ^                                                     |
              '----------------------- spool <----------------------'

While blocks go to the spool, compression is put off until they come back and the job runs again.

An encoder writes into a buffer of its own, and keeps the one that it has read. Small chunks are
first gathered in a shared buffer, since CRIU makes hundreds and a write each would cost more than
the pages do.

Waits here end when a lane moves on or fails, and a store's operations have time-outs.
"""

import os
import queue
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from reprise_agent.image.buffers import BUFFER_SIZE, BufferPool, aligned_buffer
from reprise_agent.image.chunks import GCM_TAG, Chunk, ChunkTable, Cipher
from reprise_agent.image.coding import Encoder, name_of
from reprise_agent.image.cutting import PAGE, Cutter
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.outbox import Block, Outbox
from reprise_agent.image.spool import Spool
from reprise_agent.store.background import Background
from reprise_agent.store.protocol import Buffer
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part

SMALL = 64 << 10
"""A stream up to this size is one gathered chunk."""

FULL = BUFFER_SIZE - PAGE
"""What a stream may fill of a buffer. The rest is for what the cipher adds to its chunks."""

BUCKET_PACK = 8 << 20
"""Each lane holds a whole pack, since it is sent in one request."""

_MOST_ENCODERS = 8
_SPOOLERS = 2
_REPORT_SECONDS = 0.25
_SPARE_BUFFERS = 14
"""The pump and the gathering can hold five back. The rest keep the cores at work during a sync."""


@dataclass(frozen=True)
class Method:
    """How one checkpoint is written."""

    encrypt: bool = False
    cipher: Cipher = Cipher.AES_GCM
    pack_size: int = 64 << 20
    encoders: int = 0
    """0 is one for each core."""
    lanes: int = 4
    spool: Spool | None = None
    stopping: Callable[[], bool] = lambda: False
    """Whether the job is to end after it. That can become true midway."""


@dataclass(slots=True)
class Stream:
    """One thread at a time adds to it. A chunk's number is 0 until an encoder has hashed it."""

    name: str
    size: int = 0
    chunks: "array[int]" = field(default_factory=lambda: array("I"))


@dataclass
class _Batch:
    buffer: memoryview
    used: int = 0
    pieces: list[tuple[Stream, int, int, int]] = field(default_factory=list)
    """Each one's stream, its position there, and its start and length in the buffer."""

    @property
    def encoded_size(self) -> int:
        """At most."""
        return self.used + GCM_TAG * len(self.pieces)

    def append(self, stream: Stream, start: int, length: int) -> None:
        self.pieces.append((stream, len(stream.chunks), start, length))
        stream.chunks.append(0)
        stream.size += length
        self.used = start + length


class Packer:
    def __init__(
        self, folder: JobFolder, sequence: int, method: Method, on_failure: Callable[[], None]
    ) -> None:
        self.error: RepriseError | None = None
        self._keys = folder.keys
        self._method = method
        self._on_failure = on_failure
        encoders = method.encoders or min(len(os.sched_getaffinity(0)), _MOST_ENCODERS)
        self._cutter = Cutter(folder.keys.hash)
        self._table = ChunkTable()
        self._pool = BufferPool(encoders + method.lanes + _SPARE_BUFFERS)
        self._outbox = Outbox(folder, sequence, self._table, self._pool, method.lanes)
        self._batches: queue.SimpleQueue[_Batch | Block | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._gathering = threading.Lock()
        self._gathered: _Batch | None = None
        self._spooling = True
        self._deferring = False
        self._encoders = self._start("encoder", encoders, self._encode)
        self._lanes = self._start(
            "upload", method.lanes, partial(self._outbox.lane, method.pack_size)
        )
        self._spoolers = (
            self._start("spool", _SPOOLERS, partial(self._spool, method.spool))
            if method.spool
            else []
        )

    def share(self, packs: Iterable[Part.Pack], chunks: Iterable[Chunk]) -> None:
        """Before anything is added: these chunks are in the store already."""
        self._outbox.packs += [Part.Pack(name=pack.name, size=pack.size) for pack in packs]
        for chunk in chunks:
            self._table.add(chunk)

    def known(self, name: str, chunks: Iterable[Chunk]) -> Stream | None:
        """A stream of these chunks, if all of them can be shared."""
        stream = Stream(name)
        for chunk in chunks:
            stream.chunks.append(self._table.find(chunk.id))
            stream.size += chunk.length
        return stream if all(stream.chunks) else None

    def take_buffer(self) -> memoryview:
        """An empty buffer for `add_buffer`. This wait is what holds a job to the store's speed."""
        buffer = self._pool.take(wait=True)
        if buffer is None:
            raise self.error or RepriseError("the checkpoint is closed.", cause=Cause.INTERNAL)
        return buffer

    def add_buffer(self, stream: Stream, buffer: memoryview, used: int, *, ends: bool) -> bytes:
        """Append the start of a taken buffer to a stream, and give the buffer up.

        Unless a chunk `ends` with it, the bytes returned must begin the stream's next buffer.
        """
        batch, done = _Batch(buffer), 0
        for start, length, zeros in self._cutter.cut(buffer[:used], ends=ends):
            if zeros:
                stream.chunks.append(self._table.add(Chunk.zeros(length)))
                stream.size += length
            else:
                batch.append(stream, start, length)
            done = start + length
        rest = bytes(buffer[done:used])
        self._batches.put(batch)
        return rest

    def add_small(self, stream: Stream, data: Buffer) -> None:
        """Append a copy of one chunk."""
        if not data:
            return
        with self._gathering:
            if self._gathered and self._gathered.encoded_size + len(data) > FULL:
                self._batches.put(self._gathered)
                self._gathered = None
            batch = self._gathered = self._gathered or _Batch(self.take_buffer())
            batch.buffer[batch.used : batch.used + len(data)] = data
            batch.append(stream, batch.used, len(data))

    @property
    def waiting_bytes(self) -> int:
        spool = self._method.spool
        return self._outbox.unsent_bytes + (spool.held_bytes if spool else 0)

    def finish(self, moved: Callable[[], object]) -> None:
        """Return once every pack is durable. `moved` is called now and then."""
        self._spooling = False
        if self._gathered:
            self._batches.put(self._gathered)
        for spooler in self._spoolers:
            spooler.result()
        if spool := self._method.spool:
            for block in spool.replay(iter(self.take_buffer, None)):
                self._batches.put(block)
                moved()
        self._batches.put(None)
        for encoder in self._encoders:
            encoder.result()
        self._outbox.close()
        for lane in self._lanes:
            while not lane.wait(_REPORT_SECONDS):
                moved()
        moved()
        self._pool.close()
        self.check()

    def describe(self, streams: Iterable[Stream], part: Part) -> None:
        """After `finish`: list the streams in `part`, and just the packs that they use."""
        positions: dict[int, int] = {}
        indexes = [(stream, self._table.index(stream.chunks, positions)) for stream in streams]
        self._table.clear()  # From here on the index is in memory several times over.
        for stream, index in indexes:
            part.streams.add(name=stream.name, size=stream.size, index=bytes(index))
            index.clear()
        part.packs.extend(self._outbox.packs[number] for number in positions)

    def fail(self, error: RepriseError) -> None:
        """End all waits. The first error is the one that is kept."""
        with self._lock:
            self.error = self.error or error
        self._spooling = False
        self._pool.close()
        self._batches.put(None)
        self._outbox.close(self.error)
        self._on_failure()

    def check(self) -> None:
        if self.error:
            raise self.error

    def close(self, seconds: float) -> None:
        """After `finish` or a failure. Threads that are still writing get this long to stop."""
        deadline = time.monotonic() + seconds
        for thread in (*self._lanes, *self._encoders):
            thread.wait(deadline - time.monotonic())
        idle = all(thread.wait(deadline - time.monotonic()) for thread in self._spoolers)
        if self._method.spool and idle:
            self._method.spool.close()

    def guarded(self, work: Callable[[], None]) -> None:
        """Run the body of a thread, whose failure must reach everyone who waits for it."""
        try:
            work()
        except RepriseError as error:
            self.fail(error)
        except Exception as error:
            self.fail(RepriseError(f"cannot write the image: {error!r}.", cause=Cause.INTERNAL))

    def _start(self, name: str, count: int, work: Callable[[], None]) -> list[Background[None]]:
        return [Background(partial(self.guarded, work), name) for _ in range(count)]

    def _encode(self) -> None:
        cipher = self._method.cipher if self._method.encrypt else Cipher.NONE
        encoder = Encoder(self._keys, cipher, self._store_delay)
        own = aligned_buffer(BUFFER_SIZE)
        while (work := self._batches.get()) and not self.error:
            if isinstance(work, Block):
                block = self._anew(encoder, work, own)
            else:
                block = self._new(encoder, work, own)
            if block.chunks:
                self._outbox.add(block)
                own = work.buffer
            else:
                self._pool.give_back(work.buffer)
        self._batches.put(None)  # The end is for every encoder.

    def _new(self, encoder: Encoder, batch: _Batch, into: memoryview) -> Block:
        views = [batch.buffer[start : start + length] for _, _, start, length in batch.pieces]
        names = [name_of(view, self._keys) for view in views]
        numbers, new = [], []
        for piece, name, view, (number, is_new) in zip(
            batch.pieces, names, views, self._table.reserve(names), strict=True
        ):
            piece[0].chunks[piece[1]] = number
            if is_new:
                numbers.append(number)
                new.append((name, view))
        return self._block(into, numbers, encoder.encode(new, into))

    def _anew(self, encoder: Encoder, block: Block, into: memoryview) -> Block:
        chunks = [self._table[number] for number in block.chunks]
        return self._block(into, block.chunks, encoder.recode(chunks, block.buffer, into))

    def _block(self, buffer: memoryview, numbers: Sequence[int], chunks: list[Chunk]) -> Block:
        self._table.update(numbers, chunks)
        return Block(buffer, chunks[-1].offset + chunks[-1].stored_length if chunks else 0, numbers)

    def _store_delay(self) -> float:
        return 0 if self._deferring else self._outbox.delay()

    def _spool(self, spool: Spool) -> None:
        while self._spooling and spool.has_room and not self._method.stopping():
            if block := self._outbox.take_surplus():
                self._deferring = True
                if spool.keep(block):
                    self._pool.give_back(block.buffer)
                else:
                    self._outbox.add(block)
        self._deferring = False
