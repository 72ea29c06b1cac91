"""From what a user types after --store to a store."""

import os
import re
from pathlib import Path

from reprise_agent.linux.credentials import User
from reprise_agent.store.access import CREDENTIALS, access_to
from reprise_agent.store.directory import DirectoryStore
from reprise_agent.store.protocol import Store
from reprise_agent.store.watched import Watched
from reprise_core.addresses import is_bucket, scheme_of
from reprise_core.linux.mounts import Mount, mounts
from reprise_proto.errors import Cause, RepriseError

# Unknown types count as shared: every parallel file system has a name of its own.
_LOCAL = re.compile(r"ext[234]|xfs|btrfs|bcachefs|zfs|f2fs|(dev)?tmpfs|ramfs|rootfs|overlay")


def check_location(location: str) -> None:
    if (scheme := scheme_of(location)) and scheme not in CREDENTIALS:
        raise RepriseError(
            f"checkpoints cannot be kept at a {scheme}:// address.",
            f"Name a directory with --store, or a bucket, in lower case: {'://, '.join(CREDENTIALS)}://.",
            Cause.INVALID_ARGUMENT,
        )
    if not location or "\0" in location:
        raise RepriseError(
            f"{location!r} is not a path.", "Name a directory with --store.", Cause.INVALID_ARGUMENT
        )


def open_store(location: str, owner: User, buckets: Path | None = None) -> Store:
    """A directory, used with the rights of `owner`, or a bucket that the file `buckets` lists.

    Nothing is touched yet.
    """
    check_location(location)
    if not is_bucket(location):
        return Watched(DirectoryStore(location, owner))
    if buckets is None:
        raise RepriseError(f"{location} is not a directory.", cause=Cause.INVALID_ARGUMENT)
    access = access_to(location, buckets)
    try:
        from reprise_agent.store.bucket import BucketStore
    except ModuleNotFoundError:
        raise RepriseError(
            f"the store {location} needs the package obstore.",
            "Install Reprise with the extra `cloud` or `all`.",
        ) from None
    return Watched(BucketStore(access))


def looks_local(location: str) -> bool:
    """Whether the file system is of a type that other nodes do not usually see."""
    return not is_bucket(location) and is_local(os.path.realpath(location), mounts())


def is_local(path: str, mounted: list[Mount]) -> bool:
    return bool(_LOCAL.fullmatch(file_system_type(path, mounted)))


def file_system_type(path: str, mounted: list[Mount]) -> str:
    """The type of the innermost and latest mount that holds `path`, which need not exist."""
    holders = (mount for mount in mounted if Path(path).is_relative_to(mount.point))
    innermost = max(holders, key=lambda mount: len(mount.point.parts), default=None)
    return innermost.kind if innermost else ""
