"""A store with a limit on its bandwidth, which all threads and both directions share.

Transfers are cut into slices of a fiftieth of a second. Waiting once per buffer would give the
right average, in bursts of several seconds' worth. A bucket sends an object only once it has
all of it, so there objects are paid for one after another: side by side, all would go at once.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from reprise_agent.store.protocol import ALIGNMENT, Buffer, Store
from reprise_core.addresses import is_bucket

_SLICE_SECONDS = 0.02
_CREDIT_SECONDS = 0.05
"""Covers the time that the transfers take. Idling earns no more."""
_SMALL = 16 << 10
"""Keys and records are paid for later, so that they never queue behind an image."""


class Meter(NamedTuple):
    moved: int
    held_seconds: float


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
        self.rate = bytes_per_second
        """Any thread may change it, and transfers that are waiting notice."""
        self._store = store
        self._clock = clock
        self._sleep = sleep
        self._queue = threading.Lock()
        self._gathering = threading.Lock() if is_bucket(self.location) else contextlib.nullcontext()
        self._books = threading.Lock()
        self._settled_at = clock()
        self._debt = 0.0
        self._moved = 0
        self._held = 0.0

    @property
    def meter(self) -> Meter:
        return Meter(self._moved, self._held)

    def put(self, key: str, buffers: Iterable[Buffer]) -> None:
        self._store.put(key, self._paced(buffers))

    def create(self, key: str, data: bytes) -> bool:
        self._pay(len(data), len(data))
        return self._store.create(key, data)

    def get(self, key: str, offset: int, into: memoryview) -> int:
        done = 0
        while True:
            piece = into[done : done + self._slice()]
            count = self._store.get(key, offset + done, piece)
            done += count
            # Afterwards, because most small objects are shorter than asked for.
            self._pay(count, offset + (done if count < len(piece) else len(into)))
            if count < len(piece) or done == len(into):
                return done

    def list(self, folder: str) -> list[str]:
        return self._store.list(folder)

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def _slice(self) -> int:
        return max(1, int(self.rate * _SLICE_SECONDS / ALIGNMENT)) * ALIGNMENT

    def _paced(self, buffers: Iterable[Buffer]) -> Iterator[Buffer]:
        reach = 0
        with contextlib.ExitStack() as turn:
            for buffer in buffers:
                rest = memoryview(buffer)
                if reach <= _SMALL < reach + len(rest):
                    turn.enter_context(self._gathering)
                reach += len(rest)
                while rest:
                    size = min(len(rest), self._slice())
                    self._pay(size, reach)
                    yield rest[:size]
                    rest = rest[size:]

    def _pay(self, size: int, reach: int) -> None:
        """`reach` is how far into its object the transfer goes."""
        if reach <= _SMALL:
            self._settle(size, self._clock())
            return
        with self._queue:
            wait = self._settle(size, self._clock())
            while wait > 1e-6:
                step, began = min(wait, _SLICE_SECONDS), self._clock()
                self._sleep(step)
                now = max(self._clock(), self._settled_at + step)
                self._held += self._clock() - began
                wait = self._settle(0, now)

    def _settle(self, size: int, now: float) -> float:
        """Returns how long the debt will take to pay off at the present rate."""
        with self._books:
            rate, passed = self.rate, max(0.0, now - self._settled_at)
            self._settled_at += passed
            self._debt = max(self._debt - passed * rate, -_CREDIT_SECONDS * rate) + size
            self._moved += size
            return self._debt / rate
