"""What Reprise needs of a store: five operations that directories and buckets both offer."""

from collections.abc import Iterable
from typing import Protocol

from reprise_proto.errors import Cause, RepriseError

Buffer = bytes | bytearray | memoryview

ALIGNMENT = 4096
"""Transfers whose address, offset and length are multiples of this can skip the page cache."""

UNFINISHED = ".part"
"""A killed write may leave an object named by its key, then anything, then this."""


class Missing(RepriseError):
    """There is no such object."""


class Store(Protocol):
    """Keys are paths with slashes. Any thread may call, and every failure is a RepriseError."""

    @property
    def location(self) -> str: ...

    def put(self, key: str, buffers: Iterable[Buffer]) -> None:
        """Write or replace an object, whole or not at all, and return once it is durable.

        Each buffer is done with before the next is asked for. Producing them may block or raise,
        but must start no thread.
        """

    def create(self, key: str, data: bytes) -> bool:
        """Like put, unless the object exists. Of racing callers, exactly one gets True."""

    def get(self, key: str, offset: int, into: memoryview) -> int:
        """Fill `into`, or as much of it as the object reaches, and return the count.

        Raises Missing. After any other error `into` may still be written to: do not reuse it.
        """

    def list(self, folder: str) -> list[str]:
        """The sorted names directly under `folder`. Folders, this one too, end in a slash."""

    def delete(self, key: str) -> None:
        """Remove an object or an empty folder, if it is there."""


def read_whole(store: Store, key: str, limit: int) -> bytes:
    """An object's bytes. Its owner can make it any size, so `limit` bounds what that costs."""
    size = min(16_000, limit) + 1
    while True:
        view = memoryview(bytearray(size))
        count = store.get(key, 0, view)
        if count < size:
            return bytes(view[:count])
        # Asking for one byte at the limit spares the memory that would find it out by reading.
        if size > limit or store.get(key, limit, view[:1]):
            raise damaged(store, key, "it is larger than Reprise ever writes it")
        size = min(size * 8, limit + 1)


def damaged(store: Store, key: str, how: str, cure: str = "") -> RepriseError:
    return RepriseError(f"{store.location}/{key} is damaged: {how}.", cure, Cause.DATA_LOSS)
