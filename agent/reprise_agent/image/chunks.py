"""A chunk's entry in an index, and the table of all that a checkpoint can refer to."""

import struct
import threading
from array import array
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

LARGEST_CHUNK = 1 << 20
"""A restore holds a chunk for each open stream, and a job can have hundreds of processes."""

ID_SIZE = GCM_TAG = 16
_ENTRY = struct.Struct(f"<{ID_SIZE}s{ID_SIZE}sIIIIBB")
_PLACE, _PLACE_AT = struct.Struct("<II"), 2 * ID_SIZE


class Codec(IntEnum):
    PLAIN = 0
    ZEROS = 1
    ZSTD = 2
    PLANES = 3


class Cipher(IntEnum):
    NONE = 0
    AES_CTR = 1
    """Format 1's, which takes a hash as well."""
    AES_GCM = 2


class Chunk(NamedTuple):
    id: bytes
    """The keyed hash of its plain bytes."""
    tag: bytes
    """The cipher's nonce. Except under GCM, the keyed hash of what the codec made of them."""
    pack: int
    offset: int
    stored_length: int
    length: int
    codec: int = Codec.PLAIN
    cipher: int = Cipher.NONE

    @classmethod
    def zeros(cls, length: int) -> "Chunk":
        name = length.to_bytes(ID_SIZE, "little")
        return cls(name, name, 0, 0, 0, length, Codec.ZEROS)

    @property
    def is_zeros(self) -> bool:
        return self.codec == Codec.ZEROS

    @property
    def needs_room(self) -> bool:
        """Its stored bytes are not its plain ones."""
        return bool(self.codec or self.cipher)

    def encode(self) -> bytes:
        return _ENTRY.pack(*self)


def chunks_of(index: bytes) -> Iterator[Chunk]:
    return map(Chunk._make, _ENTRY.iter_unpack(index))


def unknown_feature(index: bytes) -> str | None:
    for feature, known, column in (("codec", Codec, -2), ("cipher", Cipher, -1)):
        highest = max(index[_ENTRY.size + column :: _ENTRY.size], default=0)
        if highest >= len(known):
            return f"{feature} {highest}"
    return None


class ChunkTable:
    """Numbers distinct chunks. A dict of them would take five times the memory.

    It is asked about a block's chunks together: between two, the processor's caches would be cold.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._entries = bytearray(_ENTRY.size)  # Number 0 marks a free slot.
        self._slots = array("I", [0]) * 1024

    def __getitem__(self, number: int) -> Chunk:
        with self._lock:
            return Chunk._make(_ENTRY.unpack_from(self._entries, number * _ENTRY.size))

    def find(self, name: bytes) -> int:
        """0 if there is no such chunk."""
        with self._lock:
            return self._slots[self._slot(name)]

    def add(self, chunk: Chunk) -> int:
        """The number of the chunk with that id."""
        with self._lock:
            return self._add(chunk.id, chunk.encode())[0]

    def reserve(self, names: Iterable[bytes]) -> list[tuple[int, bool]]:
        """Each id's number, and whether it is new, and so has yet to be given to `update`."""
        with self._lock:
            return [self._add(name, name.ljust(_ENTRY.size, b"\0")) for name in names]

    def update(self, numbers: Iterable[int], chunks: Iterable[Chunk]) -> None:
        with self._lock:
            for number, chunk in zip(numbers, chunks, strict=True):
                _ENTRY.pack_into(self._entries, number * _ENTRY.size, *chunk)

    def place(self, numbers: Iterable[int], pack: int, start: int) -> None:
        """Their block begins there."""
        with self._lock:
            for at in (number * _ENTRY.size + _PLACE_AT for number in numbers):
                offset = _PLACE.unpack_from(self._entries, at)[1]
                _PLACE.pack_into(self._entries, at, pack, start + offset)

    def index(self, numbers: Iterable[int], positions: dict[int, int]) -> bytearray:
        """A stream's. `positions` renumbers the packs, and gains those that it lacks."""
        index = bytearray()
        for start in (number * _ENTRY.size for number in numbers):
            entry = self._entries[start : start + _ENTRY.size]
            if entry[-2] != Codec.ZEROS:
                pack, offset = _PLACE.unpack_from(entry, _PLACE_AT)
                position = positions.setdefault(pack, len(positions))
                _PLACE.pack_into(entry, _PLACE_AT, position, offset)
            index += entry
        return index

    def _add(self, name: bytes, entry: bytes) -> tuple[int, bool]:
        slot = self._slot(name)
        if number := self._slots[slot]:
            return number, False
        self._slots[slot] = number = len(self._entries) // _ENTRY.size
        self._entries += entry
        if 2 * number > len(self._slots):
            self._slots = array("I", [0]) * (4 * len(self._slots))
            for known in range(1, number + 1):
                start = known * _ENTRY.size
                self._slots[self._slot(bytes(self._entries[start : start + ID_SIZE]))] = known
        return number, True

    def _slot(self, name: bytes) -> int:
        slot = hash(name) % len(self._slots)
        while (number := self._slots[slot]) and not self._entries.startswith(
            name, number * _ENTRY.size
        ):
            slot = (slot + 1) % len(self._slots)
        return slot
