"""A process's GPU memory on a local disk, so that it can have it back whatever the store does.

The file has no name, and its key is never written down. It stays in the page cache if there is
room, and unlike the driver's own copy it need not.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from reprise_agent.gpu.driver import Code
from reprise_agent.gpu.transfers import BLOCK, TransferFailed
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_size

_TAG = 16


class LocalCopy:
    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._gcm = AESGCM(os.urandom(32))
        self._end = 0
        self._blocks: dict[str, list[tuple[int, int]]] = {}
        self._file = -1
        try:
            self._file = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
            os.posix_fallocate(self._file, 0, size)
        except OSError as error:
            self.close()
            raise RepriseError(
                f"cannot keep {format_size(size)} of GPU memory in {folder}: {error.strerror}.",
                "Name a larger local disk with the agent's `spool` setting.",
                Cause.RESOURCE_EXHAUSTED,
            ) from None

    def keeping(self, gpu: str, blocks: Iterable[memoryview]) -> Iterator[memoryview]:
        places = self._blocks[gpu] = []
        buffer = memoryview(bytearray(BLOCK + _TAG))
        for block in blocks:
            sealed = buffer[: len(block) + _TAG]
            self._gcm.encrypt_into(self._end.to_bytes(12), block, None, sealed)
            with contextlib.suppress(OSError):  # It shows if the copy is ever needed.
                os.pwrite(self._file, sealed, self._end)
            places.append((self._end, len(sealed)))
            self._end += len(sealed)
            yield block

    def read(self, gpu: str) -> Iterator[memoryview]:
        for offset, size in self._blocks[gpu]:
            try:
                sealed = os.pread(self._file, size, offset)
                yield memoryview(self._gcm.decrypt(offset.to_bytes(12), sealed, None))
            except (OSError, InvalidTag):
                lost = f"the disk of {self._folder} has lost its GPU memory"
                raise TransferFailed(Code.NOT_CALLED, lost) from None

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
