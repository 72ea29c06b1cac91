"""Encoded blocks on their way to the store, and the lanes that write them to packs."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reprise_agent.image.buffers import BUFFER_SIZE, BufferPool, aligned_buffer
from reprise_agent.image.chunks import ChunkTable
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.manifest import PACKS
from reprise_agent.store.protocol import ALIGNMENT
from reprise_proto.v1.image_pb2 import Part

_SLOW = 400e6
"""A store that takes fewer bytes a second than this is slower than a local disk."""
_JUDGED_AFTER = 0.05
_RESERVE = 2
"""Blocks that are left to the lanes, however slow they are."""


class Block(NamedTuple):
    buffer: memoryview
    used: int
    chunks: Sequence[int]
    """Until a lane has placed them, the table has their offsets in this block."""


class Outbox:
    def __init__(
        self, folder: JobFolder, sequence: int, table: ChunkTable, pool: BufferPool, lanes: int
    ) -> None:
        self.packs: list[Part.Pack] = []
        self.unsent_bytes = 0
        self._folder = folder
        self._sequence = sequence
        self._table = table
        self._pool = pool
        self._waiting: deque[tuple[float, Block]] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._error: Exception | None = None
        # The store's speed shows only while blocks wait for it.
        self._busy_since = self._busy_seconds = 0.0
        self._taken_bytes = -lanes * BUFFER_SIZE  # Each takes its first block at once.

    def add(self, block: Block) -> None:
        with self._changed:
            now = time.monotonic()
            if not self._waiting:
                self._busy_since = now
            self._waiting.append((now, block))
            self.unsent_bytes += block.used
            self._changed.notify_all()

    def close(self, error: Exception | None = None) -> None:
        """No more will be added. With an error, open packs are abandoned."""
        with self._changed:
            self._closed, self._error = True, self._error or error
            self._changed.notify_all()

    def delay(self) -> float:
        """How long the next block has been waiting for a lane."""
        with self._changed:
            return time.monotonic() - self._waiting[0][0] if self._waiting else 0.0

    def take_surplus(self) -> Block | None:
        """The newest block, if a slow store has enough without it. Waits a moment for one."""
        with self._changed:
            if self._changed.wait_for(self._has_surplus, _JUDGED_AFTER / 2):
                _, block = self._waiting.pop()
                self.unsent_bytes -= block.used
                return block
            return None

    def lane(self, pack_size: int) -> None:
        """The body of a thread that writes one pack after another."""
        while block := self._take():
            pack = Part.Pack(name=f"{self._sequence:08}-{os.urandom(8).hex()}")
            with self._changed:
                number = len(self.packs)
                self.packs.append(pack)
            key = self._folder.key(PACKS + pack.name)
            self._folder.store.put(key, self._fill(pack, number, block, pack_size))

    def _fill(
        self, pack: Part.Pack, number: int, block: Block | None, pack_size: int
    ) -> Iterator[memoryview]:
        """Blocks start at aligned offsets, for O_DIRECT. The last is not padded."""
        last_page, ragged = aligned_buffer(ALIGNMENT), 0
        while block:
            if ragged:
                last_page[ragged:] = bytes(ALIGNMENT - ragged)
                yield last_page
                pack.size += ALIGNMENT - ragged
            self._table.place(block.chunks, number, pack.size)
            ragged = block.used % ALIGNMENT
            last_page[:ragged] = block.buffer[block.used - ragged : block.used]
            yield block.buffer[: block.used - ragged]
            pack.size += block.used
            with self._changed:
                self.unsent_bytes -= block.used
            self._pool.give_back(block.buffer)
            block = self._take() if pack.size + BUFFER_SIZE <= pack_size else None
        yield last_page[:ragged]

    def _take(self) -> Block | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if self._error:
                raise self._error
            if not self._waiting:
                return None
            _, block = self._waiting.popleft()
            self._taken_bytes += block.used
            if not self._waiting:
                self._busy_seconds += time.monotonic() - self._busy_since
            return block

    def _has_surplus(self) -> bool:
        busy = self._busy_seconds + time.monotonic() - self._busy_since
        slow = busy > _JUDGED_AFTER and self._taken_bytes < _SLOW * busy
        return slow and len(self._waiting) > _RESERVE and not self._closed
