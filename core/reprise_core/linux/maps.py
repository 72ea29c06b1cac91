"""What a process has mapped, as /proc/PID/maps lists it."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from reprise_core.linux.processes import GONE, as_device

DELETED = b" (deleted)"

_NAMED = re.compile(rb"^(\w+)-(\w+) .(.).(.) (\w+) (\w+):(\w+) (\d+) +(\S.*)", re.MULTILINE)
_ANY = re.compile(rb"^(\w+)-(\w+) (....) \w+ \S+ (\d+)", re.MULTILINE)


class Region(NamedTuple):
    start: int
    end: int
    writable: bool
    shared: bool
    offset: int
    device: int
    inode: int
    path: bytes
    r"""Or a name such as `[heap]`. The listing cannot tell a newline from the characters \012."""


def regions(pid: int, only_if: bytes = b"") -> list[Region]:
    """Those that have a name, lowest first. None unless `only_if` is in a name, which is quick."""
    listing = Path(f"/proc/{pid}/maps").read_bytes()
    return _parsed(listing) if only_if in listing else []


def regions_of_file(pid: int, inode: int) -> list[Region]:
    lines = Path(f"/proc/{pid}/maps").read_bytes().split(b"\n")
    found = _parsed(b"\n".join(line for line in lines if b" %d " % inode in line))
    return [region for region in found if region.inode == inode]


def _parsed(listing: bytes) -> list[Region]:
    return [
        Region(
            *(int(start, 16), int(end, 16), write == b"w", share == b"s", int(offset, 16)),
            *(os.makedev(int(major, 16), int(minor, 16)), int(inode)),
            _named(path.replace(rb"\012", b"\n")),
        )
        for start, end, write, share, offset, major, minor, inode, path in _NAMED.findall(listing)
    ]


def _named(path: bytes) -> bytes:
    return os.fsencode(as_device(os.fsdecode(path))) if b"/dev/" in path else path


def layout(pid: int) -> list[tuple[int, int, bool]]:
    """Every region's start and end, and whether it only reserves its addresses."""
    listing = Path(f"/proc/{pid}/maps").read_bytes()
    return [
        (int(start, 16), int(end, 16), (rights, inode) == (b"---p", b"0"))
        for start, end, rights, inode in _ANY.findall(listing)
    ]


def anonymous(pid: int) -> list[tuple[int, int]]:
    """The start and end of each private, writable region that has no file."""
    listing = Path(f"/proc/{pid}/maps").read_bytes()
    return [
        (int(start, 16), int(end, 16))
        for start, end, rights, inode in _ANY.findall(listing)
        if (rights, inode) == (b"rw-p", b"0")
    ]


def regions_of_all(pids: Iterable[int]) -> list[Region]:
    """Passes over a process that has ended, or may not be inspected."""
    found = []
    for pid in pids:
        with contextlib.suppress(*GONE, PermissionError):
            found += regions(pid)
    return found


def exact_path(pid: int, region: Region) -> bytes:
    if b"\n" not in region.path:
        return region.path
    return os.readlink(b"/proc/%d/map_files/%x-%x" % (pid, region.start, region.end))
