"""A store with a cap on its bandwidth, which all threads and both directions share.

Transfers are cut into slices of a twentieth of a second. Waiting once per buffer would give the
right average, in bursts of several seconds' worth.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

from reprise_agent.store.protocol import ALIGNMENT, Buffer, Store

_SLICE_SECONDS = 0.05


class Paced:
    def __init__(
        self,
        store: Store,
        bytes_per_second: float,
        *,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.location = store.location
        self._store = store
        self._rate = bytes_per_second
        self._slice = max(1, int(bytes_per_second * _SLICE_SECONDS / ALIGNMENT)) * ALIGNMENT
        self._clock = clock
        self._sleep = sleep
        self._lock = threading.Lock()
        self._paid_until = clock()

    def put(self, key: str, buffers: Iterable[Buffer]) -> None:
        self._store.put(key, self._paced(buffers))

    def create(self, key: str, data: bytes) -> bool:
        self._pay(len(data))
        return self._store.create(key, data)

    def get(self, key: str, offset: int, into: memoryview) -> int:
        done = 0
        while True:
            piece = into[done : done + self._slice]
            count = self._store.get(key, offset + done, piece)
            self._pay(count)  # Afterwards, because most small objects are shorter than asked for.
            done += count
            if count < len(piece) or done == len(into):
                return done

    def list(self, folder: str) -> list[str]:
        return self._store.list(folder)

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def _paced(self, buffers: Iterable[Buffer]) -> Iterator[Buffer]:
        for buffer in buffers:
            view = memoryview(buffer)
            for start in range(0, len(view), self._slice):
                piece = view[start : start + self._slice]
                self._pay(len(piece))
                yield piece

    def _pay(self, size: int) -> None:
        with self._lock:
            now = self._clock()
            # One slice of credit covers the time the transfers take. Idling earns no more.
            self._paid_until = max(self._paid_until, now - _SLICE_SECONDS) + size / self._rate
            wait = self._paid_until - now
        if wait > 0:
            self._sleep(wait)
