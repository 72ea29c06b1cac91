"""A time-out on every operation of a store.

A call into a dead network file system cannot be interrupted, so it is made in another thread and
abandoned. An abandoned write may still land later.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from reprise_agent.store.background import Background
from reprise_agent.store.protocol import Buffer, Store
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration

T = TypeVar("T")

STALL_SECONDS = 120.0
"""Long enough for a busy file server to flush one pack."""


class Stalled(RepriseError):
    """The store did not answer in time."""


class _Turn:
    """Since when the store has been waited for; None while it waits for its caller."""

    def __init__(self) -> None:
        self.since: float | None = time.monotonic()
        self.error: RepriseError | None = None

    def waited(self) -> float:
        since = self.since
        return 0 if since is None else time.monotonic() - since

    def feed(self, buffers: Iterable[Buffer]) -> Iterator[Buffer]:
        self.since = None
        for buffer in buffers:
            self.since = time.monotonic()
            yield buffer
            if self.error:
                raise self.error
            self.since = None
        self.since = time.monotonic()


class Watched:
    def __init__(self, store: Store, stall_seconds: float = STALL_SECONDS) -> None:
        self.location = store.location
        self._store = store
        self._stall_seconds = stall_seconds

    def put(self, key: str, buffers: Iterable[Buffer]) -> None:
        turn = _Turn()
        self._watch(key, lambda: self._store.put(key, turn.feed(buffers)), turn)

    def create(self, key: str, data: bytes) -> bool:
        return self._watch(key, lambda: self._store.create(key, data), _Turn())

    def get(self, key: str, offset: int, into: memoryview) -> int:
        return self._watch(key, lambda: self._store.get(key, offset, into), _Turn())

    def list(self, folder: str) -> list[str]:
        return self._watch(folder, lambda: self._store.list(folder), _Turn())

    def delete(self, key: str) -> None:
        self._watch(key, lambda: self._store.delete(key), _Turn())

    def _watch(self, key: str, operation: Callable[[], T], turn: _Turn) -> T:
        call = Background(operation)
        while not call.wait(self._stall_seconds - turn.waited()):
            if turn.waited() >= self._stall_seconds:
                turn.error = Stalled(
                    f"the store {self.location} has not answered for "
                    f"{format_duration(self._stall_seconds)}, at {key}.",
                    "Check its file server and the network.",
                    Cause.UNAVAILABLE,
                )
                raise turn.error
        return call.result()
