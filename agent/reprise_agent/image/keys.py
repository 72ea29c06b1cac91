"""The root key of a site or a user, and the key of each job that it wraps."""

import hmac
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

from blake3 import blake3

from reprise_agent.store.private import read_private, write_private
from reprise_proto.errors import Cause, RepriseError

_SIZE = 32
_MAGIC, _VERSION = b"RPRS-KEY", 1
_HEADER = struct.Struct("<8sI8s8s12s")  # magic, version, ids of root key and job key, nonce
_CHECKSUM = 16


@dataclass(frozen=True)
class JobKeys:
    """Each is derived from its name."""

    hash: bytes = field(repr=False)
    sealing: bytes = field(repr=False)
    encryption: bytes = field(repr=False)
    chunks: bytes = field(repr=False)

    @classmethod
    def derive(cls, secret: bytes) -> "JobKeys":
        return cls(*(_derive(secret, purpose.name) for purpose in fields(cls)))


class RootKey:
    """The first secret wraps. The others are older, and still unwrap what they wrapped."""

    def __init__(self, secrets: Sequence[bytes], path: Path) -> None:
        self.path = path
        self._secrets = {_derive(secret, "id")[:8].hex(): secret for secret in secrets}
        self.id, *self.older_ids = self._secrets
        self.leasing = _derive(secrets[0], "leases")

    @classmethod
    def load(cls, path: Path) -> "RootKey":
        try:
            text = read_private(path, "the key")
        except FileNotFoundError:
            raise RepriseError(
                f"the key {path} is missing, and no checkpoint can be trusted without it.",
                "Copy it from a node that has it. A new site makes one with `reprise agent init`.",
            ) from None
        with suppress(ValueError):
            secrets = [bytes.fromhex(line) for line in text.decode("utf-8-sig").split()]
            if {len(secret) for secret in secrets} == {_SIZE}:
                return cls(secrets, path)
        raise RepriseError(
            f"the key {path} is damaged: it is not lines of {2 * _SIZE} hexadecimal digits.",
            "Copy it again from a node that has it.",
            Cause.DATA_LOSS,
        )

    @classmethod
    def create(cls, path: Path) -> "RootKey":
        """Make the key unless there is one. Racing callers all get the same."""
        if not os.path.lexists(path):
            _write(path, [os.urandom(_SIZE)], replace=False)
        return cls.load(path)

    def rotate(self) -> "RootKey":
        """Put a new secret first in the file."""
        _write(self.path.resolve(), [os.urandom(_SIZE), *self._secrets.values()], replace=True)
        return self.load(self.path)

    def new_job_key(self, owner: int, name: str) -> bytes:
        """A random key for one job, wrapped so that it opens for that owner and name only."""
        return self._wrap(os.urandom(_SIZE), owner, name)

    def unwrap(self, wrapped: bytes, owner: int, name: str, origin: str) -> JobKeys:
        return JobKeys.derive(self._unwrap(wrapped, owner, name, origin))

    def rewrap(self, wrapped: bytes, owner: int, name: str, origin: str) -> bytes:
        """The same job's key under the first secret. Unchanged if it is there already."""
        secret = self._unwrap(wrapped, owner, name, origin)
        current = _HEADER.unpack_from(wrapped)[2].hex() == self.id
        return wrapped if current else self._wrap(secret, owner, name)

    def _wrap(self, secret: bytes, owner: int, name: str) -> bytes:
        # Imported late, since it is slow to load and listing names does not need it.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce, wrapping = os.urandom(12), _derive(self._secrets[self.id], "wrapping")
        header = _HEADER.pack(
            _MAGIC, _VERSION, bytes.fromhex(self.id), _derive(secret, "id")[:8], nonce
        )
        body = header + AESGCM(wrapping).encrypt(nonce, secret, _binding(header, owner, name))
        return body + blake3(body).digest(_CHECKSUM)

    def _unwrap(self, wrapped: bytes, owner: int, name: str, origin: str) -> bytes:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        drop = f'drop "{name}" and its checkpoints with `reprise rm`.'
        restore = f"Restore that file from a backup, or {drop}"
        # Without the checksum, damage to the id would pass for a wrong key.
        body, checksum = wrapped[:-_CHECKSUM], wrapped[-_CHECKSUM:]
        intact = hmac.compare_digest(blake3(body).digest(_CHECKSUM), checksum)
        if not intact or len(body) < _HEADER.size or not body.startswith(_MAGIC):
            raise RepriseError(f"{origin} is damaged: bad checksum.", restore, Cause.DATA_LOSS)
        _, version, key_id, _, nonce = _HEADER.unpack_from(body)
        if version != _VERSION:
            raise too_new(origin, f"format {version}")
        if key_id.hex() not in self._secrets:
            raise RepriseError(
                f'"{name}" was stored under another key (id {key_id.hex()}) than {self.path} '
                f"(id {self.id}).",
                f"Add the key that stored it as a later line of that file on every node, or {drop}",
                Cause.UNAUTHENTICATED,
            )
        bound = _binding(body[: _HEADER.size], owner, name)
        try:
            wrapping = _derive(self._secrets[key_id.hex()], "wrapping")
            return AESGCM(wrapping).decrypt(nonce, body[_HEADER.size :], bound)
        except InvalidTag:
            raise RepriseError(
                f"{origin} is damaged: it was altered, or belongs to another job or user.",
                restore,
                Cause.DATA_LOSS,
            ) from None


def job_key_id(wrapped: bytes) -> bytes:
    """What stays the same when a job's key is wrapped anew."""
    return _HEADER.unpack_from(wrapped)[3] if len(wrapped) >= _HEADER.size else b""


def too_new(origin: str, feature: str) -> RepriseError:
    return RepriseError(
        f"{origin} uses {feature}, which this release of Reprise does not know.",
        "Upgrade Reprise on this node.",
    )


def _derive(secret: bytes, purpose: str) -> bytes:
    return blake3(secret, derive_key_context=f"reprise 1 {purpose}").digest()


def _binding(header: bytes, owner: int, name: str) -> bytes:
    return header + struct.pack("<I", owner) + name.encode()


def _write(path: Path, secrets: Sequence[bytes], *, replace: bool) -> None:
    try:
        write_private(path, "\n".join(secret.hex() for secret in secrets), replace=replace)
    except OSError as error:
        raise RepriseError(
            f"cannot write the key {path}: {error.strerror}.",
            "Make its folder writable, or name another file with the `key` setting.",
        ) from None
