"""Which files are local to a job's node, and which of those are the job's."""

import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from reprise_agent.files.view import View, lineage

SHARED = (b"/tmp", b"/dev/shm")
_SYSTEM = (b"/usr", b"/lib", b"/lib64", b"/bin", b"/sbin", b"/etc", b"/var/lib", b"/var/cache")
_OURS = re.compile(rb"/\.reprise-(undo-[0-9]+|[0-9a-f-]+)(/|\Z)")
"""The undo log's folders, and drafts."""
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
    """Its libraries may be replaced while the job waits, as an image's are not."""
    outlasts_job: bool = False
    """The shared folders do, as a pod's do not."""
    unlogged: tuple[bytes, ...] = ()
    """Folders that need no undo log. "/" stands for its mount alone."""
    made: frozenset[bytes] = frozenset()
    """What it made in the shared folders, with all that is in them."""
    written: frozenset[bytes] = frozenset()
    """What was there already, and it opened for writing."""
    is_exact: bool = False
    """Otherwise nobody saw what it made, and all that its user has changed there must travel."""

    def is_own(self, path: bytes) -> bool:
        made = not self.made.isdisjoint(lineage(path)) and inside(path, self.shared)
        listed = made or path in self.layer or inside(path, self.own)
        return listed and not self.is_excluded(path)

    def is_excluded(self, path: bytes) -> bool:
        return is_excluded(path, self.excluded)

    def is_local(self, path: bytes) -> bool:
        listed = path in self.layer or inside(path, self.own | self.shared)
        return listed and not self.is_excluded(path)


def inside(path: bytes, folders: Iterable[bytes]) -> bool:
    return any(path == folder or path.startswith(folder + b"/") for folder in folders)


def is_excluded(path: bytes, patterns: tuple[bytes, ...]) -> bool:
    """By one of them, or as a file of Reprise's own."""
    listed = inside(path, patterns) or any(map(_compiled(patterns).fullmatch, lineage(path)))
    return listed or bool(_OURS.search(path))


@lru_cache
def _compiled(patterns: tuple[bytes, ...]) -> "re.Pattern[bytes]":
    translated = (fnmatch.translate(pattern.decode("latin-1")) for pattern in patterns)
    return re.compile("|".join(translated).encode("latin-1"))


def is_system(path: bytes) -> bool:
    """Packages own it, so an update may replace it."""
    return inside(path, _SYSTEM)


def closed_files(
    view: View, places: Places, since_ns: int, known: set[bytes]
) -> Iterator[tuple[bytes, os.stat_result]]:
    """Those that travel. `known` do whatever their age."""
    tops = {top for top in places.own | places.made if places.is_own(top)}
    singles = {
        *tops,
        *filter(places.is_own, places.layer),
        *filter(places.is_local, places.written),
    }
    singles |= known if places.is_exact else set()
    found = [(path, status) for path in singles if (status := view.status(path))]
    yield from found
    folders = [path for path, status in found if path in tops and stat.S_ISDIR(status.st_mode)]
    roots = set(folders) if places.is_exact else {*folders, *filter(places.is_local, places.shared)}
    old_entries, pending = 0, deque(sorted(roots))
    while pending:
        folder = pending.popleft()
        entries, own = view.entries(folder), places.is_own(folder)
        for path, status in () if _is_in_a_store(entries) else entries:
            others = not own and status.st_uid != view.user.uid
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
