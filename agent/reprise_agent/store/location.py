"""From what a user types after --store to a store."""

import os
import re

from reprise_agent.linux.credentials import User
from reprise_agent.store.directory import DirectoryStore
from reprise_agent.store.protocol import Store
from reprise_agent.store.watched import Watched
from reprise_proto.errors import Cause, RepriseError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# Unknown types count as shared: every parallel file system has a name of its own.
_LOCAL = re.compile(r"ext[234]|xfs|btrfs|bcachefs|zfs|f2fs|(dev)?tmpfs|ramfs|rootfs|overlay")


def open_store(location: str, owner: User) -> Store:
    """A store that is used with the rights of `owner`. Nothing is touched yet."""
    if url := _URL.match(location):
        raise RepriseError(
            f"this release cannot keep checkpoints at a {url[1]}:// address.",
            "Name a directory that every node can reach with --store.",
            Cause.INVALID_ARGUMENT,
        )
    if not location or "\0" in location:
        raise RepriseError(
            f"{location!r} is not a path.", "Name a directory with --store.", Cause.INVALID_ARGUMENT
        )
    return Watched(DirectoryStore(location, owner))


def looks_local(location: str) -> bool:
    """Whether the file system is of a type that other nodes do not usually see."""
    if _URL.match(location):
        return False
    with open("/proc/self/mountinfo", "rb") as mounts:
        return bool(_LOCAL.fullmatch(file_system_type(os.path.realpath(location), mounts.read())))


def file_system_type(path: str, mountinfo: bytes) -> str:
    """The type of the innermost and latest mount that holds `path`, which need not exist."""
    found, depth = b"", -1
    for line in mountinfo.splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        point = point.rstrip(b"/") + b"/"
        if len(point) >= depth and os.fsencode(path + "/").startswith(point):
            found, depth = fields[fields.index(b"-", 6) + 1], len(point)
    return os.fsdecode(found)
