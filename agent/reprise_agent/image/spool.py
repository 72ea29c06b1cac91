"""A nameless file on a local disk, for blocks that a slow store cannot take yet.

Blocks are spooled once they are encoded, so they are encrypted if the image is. Nothing is lost
with a spool that is full or cannot be written: its blocks wait for the store instead.
"""

import os
import threading
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from reprise_agent.image.buffers import BUFFER_SIZE
from reprise_agent.image.outbox import Block
from reprise_agent.store.protocol import ALIGNMENT
from reprise_agent.store.transfer import transfer
from reprise_proto.errors import Cause, RepriseError


class Spool:
    def __init__(self, folder: Path, limit: int) -> None:
        """It takes at most `limit` bytes, and at most half of what is free."""
        self.held_bytes = 0
        self._folder = folder
        self._blocks: list[tuple[int, int, Sequence[int]]] = []
        self._lock = threading.Lock()
        self._file: int | None = None
        self._limit, self._end = limit, 0

    @property
    def has_room(self) -> bool:
        return self._end + BUFFER_SIZE <= self._limit

    def keep(self, block: Block) -> bool:
        padded = block.buffer[: block.used + -block.used % ALIGNMENT]
        padded[block.used :] = bytes(len(padded) - block.used)
        try:
            with self._lock:
                file = self._opened()
                if not self.has_room:
                    return False
                offset, self._end = self._end, self._end + len(padded)
            transfer(file, offset, padded, write=True)
        except OSError:
            self._limit = 0
            return False
        with self._lock:
            self._blocks.append((offset, block.used, array("I", block.chunks)))
            self.held_bytes += block.used
        return True

    def replay(self, buffers: Iterator[memoryview]) -> Iterator[Block]:
        for (offset, used, chunks), buffer in zip(self._blocks, buffers, strict=False):
            try:
                padded = buffer[: used + -used % ALIGNMENT]
                if transfer(self._opened(), offset, padded, write=False) < used:
                    raise OSError(0, "it is cut short")
            except OSError as error:
                raise RepriseError(
                    f"cannot read back the spool in {self._folder}: {error.strerror}.",
                    "Check that disk, or name another folder with the agent's `spool` setting.",
                    Cause.DATA_LOSS,
                ) from None
            self.held_bytes -= used
            yield Block(buffer, used, chunks)

    def close(self) -> None:
        """Only once no thread uses it."""
        if self._file is not None:
            os.close(self._file)
        self._file, self._limit = None, 0

    def _opened(self) -> int:
        if self._file is None:
            self._file = os.open(self._folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
            disk = os.fstatvfs(self._file)
            self._limit = min(self._limit, disk.f_bavail * disk.f_frsize // 2)
        return self._file
