"""What Reprise needs of a store: five operations that directories and buckets both offer."""

import ctypes
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from reprise_agent.store.background import Background
from reprise_proto.errors import Cause, RepriseError

Buffer = bytes | bytearray | memoryview

ALIGNMENT = 4096
"""Transfers whose address, offset and length are multiples of this can skip the page cache."""

LOAN = 1 << 20
"""What a pipe may hold. Bytes that are lent to one must not change until this many follow them."""

UNFINISHED = ".part"
"""A killed write may leave an object named by its key, then anything, then this."""

_LARGEST_STEP = 4 << 20
_DELETERS = 8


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
        """Like put, unless the object exists. Of racing callers, at most one gets True.

        A request that had to be repeated can lose to its own first try.
        """

    def get(self, key: str, offset: int, into: memoryview) -> int:
        """Fill `into`, or as much of it as the object reaches, and return the count.

        Raises Missing. After any other error `into` may still be written to: do not reuse it.
        """

    def list(self, folder: str) -> list[str]:
        """The sorted names directly under `folder`. Folders, this one too, end in a slash."""

    def delete(self, key: str) -> None:
        """Remove an object or an empty folder, if it is there."""


def steps_of(key: str) -> list[str]:
    """The folders on the way to an object, and then its name, which is empty for a folder."""
    steps = key.split("/")
    if "" in steps[:-1] or "\0" in key or {".", ".."} & set(steps):
        raise RepriseError(f"{key!r} is not a key of a store.", cause=Cause.INVALID_ARGUMENT)
    return steps


def address_of(view: memoryview) -> int:
    """Of a writable view that is not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def read_whole(store: Store, key: str, limit: int) -> bytes:
    """An object's bytes. Its owner can make it any size, so `limit` bounds what that costs."""
    pieces: list[memoryview] = []
    size, step = 0, 16_000
    while True:
        view = memoryview(bytearray(min(step, limit + 1 - size)))
        count = store.get(key, size, view)
        pieces.append(view[:count])
        size += count
        if count < len(view):
            return b"".join(pieces)
        # Asking for one byte at the limit spares the memory that would find it out by reading.
        if size > limit or (len(pieces) == 1 and store.get(key, limit, memoryview(bytearray(1)))):
            raise damaged(store, key, "it is larger than Reprise ever writes it")
        step = _LARGEST_STEP


def delete_all(store: Store, folder: str, names: Sequence[str]) -> None:
    """Several at a time: a large image is thousands of packs, and each takes a round trip."""

    def delete(share: Sequence[str]) -> None:
        for name in share:
            store.delete(folder + name)

    shares = (names[n::_DELETERS] for n in range(min(len(names), _DELETERS)))
    for deleter in [Background(partial(delete, share)) for share in shares]:
        deleter.result()


def damaged(store: Store, key: str, how: str, cure: str = "") -> RepriseError:
    return RepriseError(f"{store.location}/{key} is damaged: {how}.", cure, Cause.DATA_LOSS)
