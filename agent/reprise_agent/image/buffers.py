"""Aligned buffers, reused because touching fresh memory costs more than hashing it."""

import ctypes
import mmap
import threading
from contextlib import suppress

from reprise_agent.store.protocol import address_of

BUFFER_SIZE = 4 << 20


def aligned_buffer(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Huge pages only make it faster.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def copy(source: memoryview, into: memoryview) -> None:
    """To its start, and where ctypes can, without the GIL."""
    if source.readonly or not 0 < len(source) <= len(into):
        into[: len(source)] = source
    else:
        ctypes.memmove(address_of(into), address_of(source), len(source))


class BufferPool:
    """Lends at most `count` buffers, and makes each when it is first needed."""

    def __init__(self, count: int) -> None:
        self._left = count
        self._free: list[memoryview] = []
        self._closed = False
        self._changed = threading.Condition()

    def take(self, *, wait: bool) -> memoryview | None:
        """None if the pool is closed, or empty and not waited for."""
        with self._changed:
            self._changed.wait_for(lambda: not wait or self._left or self._closed)
            if self._closed or not self._left:
                return None
            self._left -= 1
            return self._free.pop() if self._free else aligned_buffer(BUFFER_SIZE)

    def give_back(self, buffer: memoryview, *, reusable: bool = True) -> None:
        with self._changed:
            self._left += 1
            if reusable and not self._closed:
                self._free.append(buffer)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._free.clear()
            self._changed.notify_all()
