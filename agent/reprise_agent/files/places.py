"""Which folders a job's closed files are looked for in, and which files there are the job's.

The kernel does not record who made a file. In a folder that jobs share, a file counts as the
job's if its user owns it, no other process is using it, and it changed during the run or is in a
small working folder.
"""

import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from reprise_agent.files.changes import is_beside
from reprise_agent.files.view import View

SHARED = (b"/tmp", b"/dev/shm")
_SYSTEM = (b"/usr", b"/lib", b"/lib64", b"/bin", b"/sbin", b"/etc", b"/var/lib", b"/var/cache")
_ROTATION = re.compile(rb"(.*?)[.-][0-9][-0-9_]*(\.(gz|bz2|xz|zst|zip))?", re.DOTALL)
_SMALL_BYTES, _SMALL_ENTRIES = 256 << 20, 5000
_MOST_OLD_ENTRIES = 50_000
"""The job is frozen while folders are searched, and a user's old files can be countless."""


class Scratch(NamedTuple):
    own: set[bytes]
    """Folders that a scheduler made for the job."""
    shared: set[bytes]


@dataclass(frozen=True)
class Places:
    own: frozenset[bytes]
    """All in them is the job's."""
    shared: frozenset[bytes]
    excluded: tuple[bytes, ...]
    layer: frozenset[bytes] = frozenset()
    """What it wrote to its container's root. Each path counts by itself, without what is in it."""
    removed: tuple[bytes, ...] = ()
    """Where it removed what the container's image has."""
    scratch: frozenset[bytes] = frozenset()
    """Those of its own folders that a scheduler made."""
    updatable: bool = False
    """The system's libraries may be replaced while the job waits, as an image's are not."""

    def is_own(self, path: bytes) -> bool:
        return (path in self.layer or inside(path, self.own)) and not self.is_excluded(path)

    def is_excluded(self, path: bytes) -> bool:
        return inside(path, self.excluded) or any(map(self._pattern.match, lineage(path)))

    @cached_property
    def _pattern(self) -> "re.Pattern[bytes]":
        patterns = (fnmatch.translate(pattern.decode("latin-1")) for pattern in self.excluded)
        return re.compile("|".join(patterns).encode("latin-1"))

    def is_local(self, path: bytes) -> bool:
        listed = path in self.layer or inside(path, self.own | self.shared)
        return listed and not self.is_excluded(path)


def lineage(path: bytes) -> Iterator[bytes]:
    """The path, and each folder above it but the root."""
    while path.strip(b"/"):
        yield path
        path = os.path.dirname(path)


def inside(path: bytes, folders: Iterable[bytes]) -> bool:
    return any(path == folder or path.startswith(folder + b"/") for folder in folders)


def rotated_from(path: bytes) -> bytes | None:
    """The log of which it would be an earlier part, as `log.1` and `log.2031-05-17.gz` are."""
    match = _ROTATION.fullmatch(path)
    return match[1] if match else None


def is_system(path: bytes) -> bool:
    """Packages own it, so an update may replace it."""
    return inside(path, _SYSTEM)


def closed_files(
    view: View, places: Places, since_ns: int, known: set[bytes], foreign: set[bytes]
) -> Iterator[tuple[bytes, os.stat_result]]:
    """`known` are the job's whatever their age. `foreign` are in use by others alone."""
    roots = {root for root in places.own | places.shared if not places.is_excluded(root)}
    singles = {*(roots & places.own), *filter(places.is_own, places.layer)}
    yield from ((path, status) for path in singles if (status := view.status(path)))
    old_entries, pending = 0, deque(sorted(roots))
    while pending:
        folder = pending.popleft()
        entries, own = view.entries(folder), inside(folder, places.own)
        for path, status in () if _is_in_a_store(entries) else entries:
            # What a restore saved stays on its node, or each restore would enlarge the image.
            not_the_jobs = status.st_uid != view.user.uid or path in foreign or is_beside(path)
            others = not own and not_the_jobs
            if others or path in roots or places.is_excluded(path):
                continue
            if own or path in known or view.changed_since(path, status, since_ns):
                yield path, status
            elif (old_entries := old_entries + 1) > _MOST_OLD_ENTRIES:
                continue
            if stat.S_ISDIR(status.st_mode):
                pending.append(path)


def small_folder(view: View, places: Places, top: bytes) -> set[bytes]:
    """All in a working folder that is local to the node, unless that is a lot."""
    found: set[bytes] = set()
    searched = places.is_local(top) and top not in places.shared | places.layer
    size, pending = 0, [top] if searched else []
    while pending:
        entries = view.entries(pending.pop())
        for path, status in () if _is_in_a_store(entries) else entries:
            if not places.is_excluded(path):
                found.add(path)
                size += status.st_size
                pending += [path] if stat.S_ISDIR(status.st_mode) else []
        if size > _SMALL_BYTES or len(found) > _SMALL_ENTRIES:
            return set()
    return found


def _is_in_a_store(entries: list[tuple[bytes, os.stat_result]]) -> bool:
    return {b"key", b"records"} <= {os.path.basename(path) for path, _ in entries}
