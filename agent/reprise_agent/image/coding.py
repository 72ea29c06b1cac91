"""From a chunk's plain bytes to its stored bytes, and back.

The cipher is AES-CTR with the chunk's tag as its nonce, which is the SIV construction. Unlike GCM
it adds no bytes, so pages stay aligned, and an uncompressed chunk is hashed only once.
"""

import ctypes
import hmac
import time
from collections.abc import Callable
from functools import cached_property

from blake3 import blake3

from reprise_agent.image.buffers import BUFFER_SIZE
from reprise_agent.image.chunks import ID_SIZE, Chunk, Cipher, Codec
from reprise_agent.image.compression import Compressor, Decompressor
from reprise_agent.image.keys import JobKeys
from reprise_agent.store.protocol import address_of

_FIRST_GUESS = 500e6
_MEMORY = 0.95
"""The weight that earlier chunks keep in the codec's measured speed."""
_WORTH_KEEPING = 0.97


def name_of(data: bytes | memoryview, keys: JobKeys) -> bytes:
    return blake3(data, key=keys.hash).digest(ID_SIZE)


class Keystream:
    """For one thread. Unlike `update` and a slice's assignment, its calls release the GIL."""

    def __init__(self, keys: JobKeys) -> None:
        self._keys = keys
        self._spare = bytearray()

    def apply(self, nonce: bytes, data: memoryview) -> None:
        """Encrypt or decrypt in place."""
        from cryptography.hazmat.primitives import ciphers  # It is slow to load.

        if len(self._spare) < len(data):
            self._spare = bytearray(len(data))
        key, mode = ciphers.algorithms.AES(self._keys.encryption), ciphers.modes.CTR(nonce)
        ciphers.Cipher(key, mode).encryptor().update_into(data, self._spare)
        if data:
            ctypes.memmove(address_of(data), address_of(memoryview(self._spare)), len(data))


class Encoder:
    """For one thread. It compresses for as long as the store would not wait for it.

    `store_delay` is how long the next block for the store has been waiting. The codec's speed is
    taken by the wall clock, so it falls when no core is free.
    """

    def __init__(self, keys: JobKeys, encrypt: bool, store_delay: Callable[[], float]) -> None:
        self._keys = keys
        self._keystream = Keystream(keys)
        self._cipher = Cipher.AES_CTR if encrypt else Cipher.NONE
        self._store_delay = store_delay
        self._bytes, self._seconds = float(BUFFER_SIZE), BUFFER_SIZE / _FIRST_GUESS

    def encode(self, chunk: Chunk, buffer: memoryview, offset: int) -> Chunk:
        """Moves a plain chunk down to `offset` in its buffer, and never makes it longer."""
        data: bytes | memoryview = buffer[chunk.offset : chunk.offset + chunk.length]
        codec, tag = Codec.PLAIN, chunk.id
        if self._store_delay() > BUFFER_SIZE * self._seconds / self._bytes:
            tried, smaller = self._compress(memoryview(data))
            if len(smaller) < _WORTH_KEEPING * chunk.length:
                codec, data, tag = tried, smaller, name_of(smaller, self._keys)
        stored = buffer[offset : offset + len(data)]
        if codec != Codec.PLAIN or offset != chunk.offset:
            stored[:] = data
        if self._cipher:
            self._keystream.apply(tag, stored)
        return Chunk(chunk.id, tag, 0, offset, len(data), chunk.length, codec, self._cipher)

    def recode(self, chunk: Chunk, buffer: memoryview, offset: int) -> Chunk:
        """The same for a chunk that was encoded before, and may have been left plain in haste."""
        stored = buffer[chunk.offset : chunk.offset + chunk.stored_length]
        if chunk.codec != Codec.PLAIN:
            buffer[offset : offset + len(stored)] = stored
            return chunk._replace(offset=offset)
        if chunk.cipher:
            self._keystream.apply(chunk.tag, stored)
        return self.encode(chunk, buffer, offset)

    @cached_property
    def _compressor(self) -> Compressor:
        return Compressor()

    def _compress(self, data: memoryview) -> tuple[Codec, bytes]:
        compressor, started = self._compressor, time.monotonic()
        result = compressor.compress(data)
        self._bytes = _MEMORY * self._bytes + len(data)
        self._seconds = _MEMORY * self._seconds + time.monotonic() - started
        return result


class Decoder:
    """For one thread."""

    def __init__(self, keys: JobKeys) -> None:
        self._keys = keys
        self._keystream = Keystream(keys)

    def decode(self, chunk: Chunk, stored: memoryview, spare: memoryview) -> memoryview | None:
        """The plain bytes, in `stored` or at the start of `spare`. None if they were altered."""
        if chunk.cipher:
            self._keystream.apply(chunk.tag, stored)
        # The decompressor may run as root, and the pack is its user's to write.
        if not hmac.compare_digest(name_of(stored, self._keys), chunk.tag):
            return None
        if chunk.codec == Codec.PLAIN:
            return stored
        plain = spare[: chunk.length]
        self._decompressor.decompress(chunk.codec, stored, plain)
        return plain if hmac.compare_digest(name_of(plain, self._keys), chunk.id) else None

    @cached_property
    def _decompressor(self) -> Decompressor:
        return Decompressor()
