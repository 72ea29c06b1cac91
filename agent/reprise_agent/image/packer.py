"""Cuts streams into chunks, hashes them and writes them to packs, in several threads.

A full buffer goes to the store as it is. Small and ragged chunks are first gathered in a shared
buffer, since CRIU makes hundreds and a write each would cost more than the pages do.

Waits here end when a lane moves on or fails, and a store's operations have time-outs.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from blake3 import blake3

from reprise_agent.image.buffers import BUFFER_SIZE, BufferPool
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.manifest import PACKS, Chunk
from reprise_agent.store.background import Background
from reprise_agent.store.protocol import ALIGNMENT, Buffer
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part

CHUNK_SIZE = 1 << 20
"""A restore holds a chunk for each open stream, and a job can have hundreds of processes."""

PACK_SIZE = 64 << 20
_LANES = 4
_BUFFERS = 10


@dataclass
class Stream:
    """One thread at a time adds to it. A chunk's entry is empty until a lane has placed it."""

    name: str
    size: int = 0
    entries: list[bytes] = field(default_factory=list)


@dataclass
class _Block:
    buffer: memoryview
    used: int = 0
    chunks: list[tuple[Stream, int, int, int]] = field(default_factory=list)
    """Each one's stream, its position there, and its start and length in the buffer."""

    def append(self, stream: Stream, length: int) -> None:
        self.chunks.append((stream, len(stream.entries), self.used, length))
        stream.entries.append(b"")
        stream.size += length
        self.used += length


class Packer:
    def __init__(self, folder: JobFolder, sequence: int, on_failure: Callable[[], None]) -> None:
        self.error: RepriseError | None = None
        self._folder = folder
        self._sequence = sequence
        self._on_failure = on_failure
        self._pool = BufferPool(_BUFFERS)
        self._blocks: queue.SimpleQueue[_Block | None] = queue.SimpleQueue()
        self._packs: list[Part.Pack] = []
        self._lock = threading.Lock()
        self._gathering = threading.Lock()
        self._gathered: _Block | None = None
        self._lanes = [Background(partial(self.guarded, self._lane)) for _ in range(_LANES)]

    def take_buffer(self) -> memoryview:
        """An empty buffer for `add_buffer`. This wait is what holds a job to the store's speed."""
        buffer = self._pool.take(wait=True)
        if buffer is None:
            raise self.error or RepriseError("the checkpoint is closed.", cause=Cause.INTERNAL)
        return buffer

    def add_buffer(self, stream: Stream, buffer: memoryview, used: int) -> None:
        """Append the start of a taken buffer to a stream, and give the buffer up."""
        aligned = used - used % CHUNK_SIZE if used % ALIGNMENT else used
        ragged = bytes(buffer[aligned:used])
        block = _Block(buffer)
        while block.used < aligned:
            block.append(stream, min(CHUNK_SIZE, aligned - block.used))
        if aligned:
            self._blocks.put(block)
        else:
            self._pool.give_back(buffer)
        self.add_small(stream, ragged)

    def add_small(self, stream: Stream, data: Buffer) -> None:
        """Append a copy of at most one chunk."""
        if not data:
            return
        with self._gathering:
            block = self._gathered
            if block and block.used + len(data) > BUFFER_SIZE:
                padding = -block.used % ALIGNMENT
                block.buffer[block.used : block.used + padding] = bytes(padding)
                block.used += padding
                self._blocks.put(block)
                block = self._gathered = None
            if block is None:
                block = self._gathered = _Block(self.take_buffer())
            block.buffer[block.used : block.used + len(data)] = data
            block.append(stream, len(data))

    def finish(self) -> list[Part.Pack]:
        """Return once every pack is durable."""
        if self._gathered:
            self._blocks.put(self._gathered)  # Nothing follows it, so it needs no padding.
        self._blocks.put(None)
        for lane in self._lanes:
            lane.result()
        self._pool.close()
        self.check()
        return self._packs

    def fail(self, error: RepriseError) -> None:
        """End all waits. The first error is the one that is kept."""
        with self._lock:
            self.error = self.error or error
        self._pool.close()
        self._blocks.put(None)
        self._on_failure()

    def check(self) -> None:
        if self.error:
            raise self.error

    def settle(self, seconds: float) -> None:
        """After a failure, give the lanes this long to stop writing."""
        deadline = time.monotonic() + seconds
        for lane in self._lanes:
            lane.wait(deadline - time.monotonic())

    def guarded(self, work: Callable[[], None]) -> None:
        """Run the body of a thread, whose failure must reach everyone who waits for it."""
        try:
            work()
        except RepriseError as error:
            self.fail(error)
        except Exception as error:
            self.fail(RepriseError(f"cannot write the image: {error!r}.", cause=Cause.INTERNAL))

    def _lane(self) -> None:
        while block := self._next_block():
            pack = Part.Pack(name=f"{self._sequence:08}-{os.urandom(8).hex()}")
            with self._lock:
                number = len(self._packs)
                self._packs.append(pack)
            key = self._folder.key(PACKS + pack.name)
            self._folder.store.put(key, self._fill(pack, number, block))

    def _fill(self, pack: Part.Pack, number: int, block: _Block | None) -> Iterator[memoryview]:
        while block:
            for stream, position, start, length in block.chunks:
                digest = blake3(block.buffer[start : start + length], key=self._folder.keys.hash)
                chunk = Chunk(digest.digest(), number, pack.size + start, length, length)
                stream.entries[position] = chunk.encode()
            yield block.buffer[: block.used]
            pack.size += block.used
            self._pool.give_back(block.buffer)
            block = self._next_block() if pack.size < PACK_SIZE else None
        self.check()

    def _next_block(self) -> _Block | None:
        block = self._blocks.get()
        if block is None:
            self._blocks.put(None)  # The end is for every lane.
        self.check()
        return block
