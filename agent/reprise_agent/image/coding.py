"""From a chunk's plain bytes to its stored bytes, and back.

GCM authenticates as it decrypts, so a restore reads each byte once and hashes none. Every call on a
chunk's bytes releases the GIL, which a slice's assignment would not.
"""

import hmac
import itertools
import os
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from blake3 import blake3

from reprise_agent.image.buffers import BUFFER_SIZE, copy
from reprise_agent.image.chunks import GCM_TAG, ID_SIZE, LARGEST_CHUNK, Chunk, Cipher, Codec
from reprise_agent.image.compression import Compressor, Decompressor
from reprise_agent.image.keys import JobKeys

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_FIRST_GUESS = 500e6
_MEMORY = 0.95
"""The weight that earlier chunks keep in the codec's measured speed."""
_WORTH_KEEPING = 0.97
_NONCE = 12


def name_of(data: bytes | memoryview, keys: JobKeys) -> bytes:
    return blake3(data, key=keys.hash).digest(ID_SIZE)


def _gcm(keys: JobKeys) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # It is slow to load.

    return AESGCM(keys.chunks)


def _ctr(keys: JobKeys, tag: bytes, data: memoryview, into: memoryview) -> memoryview:
    """Either way."""
    from cryptography.hazmat.primitives import ciphers

    key, mode = ciphers.algorithms.AES(keys.encryption), ciphers.modes.CTR(tag)
    return into[: ciphers.Cipher(key, mode).encryptor().update_into(data, into)]


class Encoder:
    """For one thread. It compresses for as long as the store would not wait for it.

    `store_delay` is how long the next block for the store has been waiting. The codec's speed is
    taken by the wall clock, so it falls when no core is free.
    """

    def __init__(self, keys: JobKeys, cipher: Cipher, store_delay: Callable[[], float]) -> None:
        self._keys = keys
        self._cipher = cipher
        self._gcm = _gcm(keys) if cipher == Cipher.AES_GCM else None
        self._nonces = itertools.count(int.from_bytes(os.urandom(_NONCE)))
        self._decoder = Decoder(keys)
        self._store_delay = store_delay
        self._bytes, self._seconds = float(BUFFER_SIZE), BUFFER_SIZE / _FIRST_GUESS

    def encode(self, named: Iterable[tuple[bytes, memoryview]], buffer: memoryview) -> list[Chunk]:
        """Side by side in another buffer, where each takes at most `GCM_TAG` more bytes."""
        chunks, offset, compress = [], 0, self._compresses()
        for name, plain in named:
            chunks.append(chunk := self._encode(name, plain, buffer, offset, compress))
            offset += chunk.stored_length
        return chunks

    def recode(self, old: Iterable[Chunk], source: memoryview, buffer: memoryview) -> list[Chunk]:
        """The same for chunks that were encoded before, and may have been left plain in haste."""
        chunks, offset, compress = [], 0, self._compresses()
        for chunk in old:
            stored = source[chunk.offset : chunk.offset + chunk.stored_length]
            if chunk.codec != Codec.PLAIN or not compress:
                copy(stored, buffer[offset:])
                chunks.append(chunk._replace(offset=offset))
            elif (plain := self._decoder.decode(chunk, stored, self._spare)) is not None:
                chunks.append(self._encode(chunk.id, plain, buffer, offset, compress))
            else:
                raise ValueError("the spool gave back other bytes")
            offset += chunks[-1].stored_length
        return chunks

    def _encode(
        self, name: bytes, plain: memoryview, buffer: memoryview, offset: int, compress: bool
    ) -> Chunk:
        codec, data = Codec.PLAIN, plain
        if compress:
            tried, smaller = self._compress(plain)
            if len(smaller) < _WORTH_KEEPING * len(plain):
                codec, data = tried, smaller
        if not self._gcm:
            tag = name if codec == Codec.PLAIN else name_of(data, self._keys)
            if self._cipher:
                _ctr(self._keys, tag, data, buffer[offset:])
            else:
                copy(data, buffer[offset:])
            return Chunk(name, tag, 0, offset, len(data), len(plain), codec, self._cipher)
        nonce = next(self._nonces).to_bytes(ID_SIZE, "little")
        size = len(data) + GCM_TAG
        self._gcm.encrypt_into(nonce[:_NONCE], data, name, buffer[offset : offset + size])
        return Chunk(name, nonce, 0, offset, size, len(plain), codec, Cipher.AES_GCM)

    @cached_property
    def _compressor(self) -> Compressor:
        return Compressor()

    @cached_property
    def _spare(self) -> memoryview:
        return memoryview(bytearray(LARGEST_CHUNK))

    def _compresses(self) -> bool:
        return self._store_delay() > BUFFER_SIZE * self._seconds / self._bytes

    def _compress(self, data: memoryview) -> tuple[Codec, memoryview]:
        compressor, started = self._compressor, time.monotonic()
        result = compressor.compress(data)
        self._bytes = _MEMORY * self._bytes + len(data)
        self._seconds = _MEMORY * self._seconds + time.monotonic() - started
        return result


class Decoder:
    """For one thread."""

    def __init__(self, keys: JobKeys) -> None:
        self._keys = keys
        self._decrypted = memoryview(b"")

    def decode(self, chunk: Chunk, stored: memoryview, spare: memoryview) -> memoryview | None:
        """The plain bytes, at the start of `spare` if `needs_room`. None if they were altered."""
        plain = spare[: chunk.length]
        if chunk.codec == Codec.PLAIN:
            return self._authentic(chunk, stored, plain)
        if chunk.cipher and len(self._decrypted) < len(stored):
            self._decrypted = memoryview(bytearray(len(stored)))
        # The decompressor may run as root, and the pack is its user's to write.
        if (data := self._authentic(chunk, stored, self._decrypted)) is None:
            return None
        self._decompressor.decompress(chunk.codec, data, plain)
        return plain

    def _authentic(self, chunk: Chunk, stored: memoryview, room: memoryview) -> memoryview | None:
        """The codec's output."""
        if chunk.cipher == Cipher.AES_GCM:
            data = room[: len(stored) - GCM_TAG]
            try:
                self._gcm.decrypt_into(chunk.tag[:_NONCE], stored, chunk.id, data)
            except self._altered:
                return None
            return data
        if chunk.cipher == Cipher.AES_CTR:
            stored = _ctr(self._keys, chunk.tag, stored, room)
        return stored if hmac.compare_digest(name_of(stored, self._keys), chunk.tag) else None

    @cached_property
    def _altered(self) -> type[Exception]:
        from cryptography.exceptions import InvalidTag

        return InvalidTag

    @cached_property
    def _gcm(self) -> "AESGCM":
        return _gcm(self._keys)

    @cached_property
    def _decompressor(self) -> Decompressor:
        return Decompressor()
