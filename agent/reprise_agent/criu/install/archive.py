"""A private build as one file, for nodes with no network or no apt.

Unpacking copies the contents of the files that the manifest lists, and takes nothing else from
the archive: no link, owner or mode. That is safe without tarfile's filters, which early
releases of Python 3.11 lack.
"""

import gzip
import os
import platform
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from reprise_agent.criu.install.build import MANIFEST, PROGRAM, Manifest
from reprise_proto.errors import Cause, RepriseError

_LARGEST_MANIFEST = 1 << 20
_LARGEST_BUILD = 512 << 20  # A real one is under 30 MB.


def pack(build: Path, archive: Path) -> None:
    if os.path.exists(archive) and not archive.is_file():
        raise RepriseError(
            f"cannot export to {archive}: it is not a plain file.",
            "Give --export a file name, such as criu.tar.gz.",
            Cause.INVALID_ARGUMENT,
        )
    partial = archive.with_name(f".reprise-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=6, dereference=True) as tar:
                for name in (MANIFEST, *Manifest.read(build).files):
                    tar.add(build / name, name)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(archive)
    except OSError as error:
        raise RepriseError(
            f"cannot export to {archive}: {error.strerror}.",
            "Give --export a file in a folder that you can write to.",
        ) from None
    finally:
        with suppress(OSError):  # It is gone already, or never was.
            partial.unlink()


def read_manifest(archive: Path) -> Manifest:
    with _opened(archive) as (_, manifest):
        return manifest


def unpack(archive: Path, build: Path) -> None:
    """Fill the empty folder `build`."""
    with _opened(archive) as (tar, manifest):
        room = _LARGEST_BUILD
        while member := tar.next():
            if member.name not in manifest.files:
                raise ValueError(f"it holds {member.name!r}, which its manifest does not list")
            target = build / member.name
            target.parent.mkdir(exist_ok=True)
            with _contents(tar, member, room) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file)
            room -= member.size
        if damaged := manifest.damaged_files(build):
            raise ValueError(f"{damaged[0]} is missing or altered")
    for name in (PROGRAM, manifest.loader):
        (build / name).chmod(0o755)
    manifest.write(build)


@contextmanager
def _opened(archive: Path) -> Iterator[tuple[tarfile.TarFile, Manifest]]:
    try:
        file = archive.open("rb")
    except OSError as error:
        raise RepriseError(
            f"cannot read {archive}: {error.strerror}.",
            "Give --from a file made by `reprise setup --export FILE`.",
        ) from None
    try:
        with file, tarfile.open(fileobj=file, mode="r:*") as tar:
            first = tar.next()
            if first is None or first.name != MANIFEST:
                raise ValueError(f"it does not start with {MANIFEST}")
            manifest = Manifest.parse(_contents(tar, first, _LARGEST_MANIFEST).read())
            if manifest.machine != platform.machine():
                raise RepriseError(
                    f"{archive} holds CRIU for {manifest.machine}; this is {platform.machine()}.",
                    "Export it on a machine of this architecture.",
                )
            yield tar, manifest
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        reason = "it cannot be read as a tar file" if "\n" in str(error) else error
        raise RepriseError(
            f"{archive} is damaged, or was not made by `reprise setup --export`: {reason}.",
            "Copy or export it again.",
            Cause.DATA_LOSS,
        ) from None


def _contents(tar: tarfile.TarFile, member: tarfile.TarInfo, largest: int) -> IO[bytes]:
    contents = tar.extractfile(member) if member.isreg() else None
    if contents is None:
        raise ValueError(f"{member.name} is not a plain file")
    if member.size > largest:
        raise ValueError(f"{member.name} is too large")
    return contents
