"""The root key of a site or a user, and the key of each job that it wraps."""

import hmac
import os
import stat
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from blake3 import blake3

from reprise_proto.errors import Cause, RepriseError

_SIZE = 32
_MAGIC, _VERSION = b"RPRS-KEY", 1
_HEADER = struct.Struct("<8sI8s12s")  # magic, version, root key's id, nonce
_CHECKSUM = 16


@dataclass(frozen=True)
class JobKeys:
    hash: bytes = field(repr=False)
    mac: bytes = field(repr=False)
    encryption: bytes = field(repr=False)

    @classmethod
    def derive(cls, secret: bytes) -> "JobKeys":
        return cls(*(_derive(secret, purpose) for purpose in ("hash", "mac", "encryption")))


class RootKey:
    def __init__(self, secret: bytes, path: Path) -> None:
        self.path = path
        self.id = _derive(secret, "id")[:8].hex()
        self._wrapping = _derive(secret, "wrapping")
        self.leasing = _derive(secret, "leases")

    @classmethod
    def load(cls, path: Path) -> "RootKey":
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                _check_private(path, os.fstat(file.fileno()))
                text = file.read(1024)
        except FileNotFoundError:
            raise RepriseError(
                f"the key {path} is missing, and no checkpoint can be trusted without it.",
                "Copy it from a node that has it. A new site makes one with `reprise agent init`.",
            ) from None
        except OSError as error:
            raise RepriseError(
                f"cannot read the key {path}: {error.strerror}.",
                "It must be a file that belongs to the agent's user.",
            ) from None
        with suppress(ValueError):
            if len(secret := bytes.fromhex(text.decode())) == _SIZE:
                return cls(secret, path)
        raise RepriseError(
            f"the key {path} is damaged: it is not {2 * _SIZE} hexadecimal digits.",
            "Copy it again from a node that has it.",
            Cause.DATA_LOSS,
        )

    @classmethod
    def create(cls, path: Path) -> "RootKey":
        """Make the key unless there is one. Racing callers all get the same."""
        try:
            if not os.path.lexists(path):
                _write_new(path)
        except OSError as error:
            raise RepriseError(
                f"cannot write the key {path}: {error.strerror}.",
                "Make its folder writable, or name another file with the `key` setting.",
            ) from None
        return cls.load(path)

    def new_job_key(self, owner: int, name: str) -> bytes:
        """A random key for one job, wrapped so that it opens for that owner and name only."""
        # Imported late, since it is slow to load and listing names does not need it.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(12)
        header = _HEADER.pack(_MAGIC, _VERSION, bytes.fromhex(self.id), nonce)
        bound = _binding(header, owner, name)
        body = header + AESGCM(self._wrapping).encrypt(nonce, os.urandom(_SIZE), bound)
        return body + blake3(body).digest(_CHECKSUM)

    def unwrap(self, wrapped: bytes, owner: int, name: str, origin: str) -> JobKeys:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        drop = f'drop "{name}" and its checkpoints with `reprise rm`.'
        restore = f"Restore that file from a backup, or {drop}"
        # Without the checksum, damage to the id would pass for a wrong key.
        body, checksum = wrapped[:-_CHECKSUM], wrapped[-_CHECKSUM:]
        intact = hmac.compare_digest(blake3(body).digest(_CHECKSUM), checksum)
        if not intact or len(body) < _HEADER.size or not body.startswith(_MAGIC):
            raise RepriseError(f"{origin} is damaged: bad checksum.", restore, Cause.DATA_LOSS)
        _, version, key_id, nonce = _HEADER.unpack_from(body)
        if version != _VERSION:
            raise too_new(origin, f"format {version}")
        if key_id.hex() != self.id:
            raise RepriseError(
                f'"{name}" was stored under another key (id {key_id.hex()}) than {self.path} '
                f"(id {self.id}).",
                f"Give every node the key that stored it, or {drop}",
                Cause.UNAUTHENTICATED,
            )
        bound = _binding(body[: _HEADER.size], owner, name)
        try:
            secret = AESGCM(self._wrapping).decrypt(nonce, body[_HEADER.size :], bound)
        except InvalidTag:
            raise RepriseError(
                f"{origin} is damaged: it was altered, or belongs to another job or user.",
                restore,
                Cause.DATA_LOSS,
            ) from None
        return JobKeys.derive(secret)


def too_new(origin: str, feature: str) -> RepriseError:
    return RepriseError(
        f"{origin} uses {feature}, which this release of Reprise does not know.",
        "Upgrade Reprise on this node.",
    )


def _derive(secret: bytes, purpose: str) -> bytes:
    return blake3(secret, derive_key_context=f"reprise 1 {purpose}").digest()


def _binding(header: bytes, owner: int, name: str) -> bytes:
    return header + struct.pack("<I", owner) + name.encode()


def _check_private(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise RepriseError(f"the key {path} is not a regular file.", "Put the key itself there.")
    if status.st_mode & 0o077 or status.st_uid != os.geteuid():
        raise RepriseError(
            f"other users can read or change the key {path}, and could forge checkpoints.",
            f"Run: chown {os.geteuid()} {path} && chmod 600 {path}",
            Cause.PERMISSION_DENIED,
        )


def _write_new(path: Path) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(file, "w") as text:
            print(os.urandom(_SIZE).hex(), file=text, flush=True)
            os.fsync(file)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
