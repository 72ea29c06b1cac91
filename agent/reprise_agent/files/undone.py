"""Where what a restore takes from a job's files is kept: in folders that mirror their paths."""

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from reprise_agent.files.view import View, lineage

UNDONE = b"undone"


@dataclass
class _Mirror:
    top: bytes
    taken: set[bytes] = field(default_factory=set)
    above: set[bytes] = field(default_factory=set)


class Undone:
    def __init__(
        self, view: View, folder_for: Callable[[bytes], bytes], register: Callable[[bytes], None]
    ) -> None:
        """`folder_for` makes one of the job's folders for a path. `register` is told of each."""
        self._view = view
        self.folder_for = folder_for
        self._register = register
        self._mirrors: dict[bytes, list[_Mirror]] = {}
        self.kept: list[bytes] = []
        self.is_needed = False
        """Some of what it holds stays out of its place, although the restore has failed."""

    def place_for(self, path: bytes, folder: bytes = b"") -> bytes:
        """A free one, whose folder is yet to be made. `folder` is on the file's own file system."""
        folder = folder or self.folder_for(path)
        if folder not in self._mirrors:
            self._register(folder)
        mirrors, steps = self._mirrors.setdefault(folder, []), set(lineage(path))
        free = (m for m in mirrors if path not in m.above and not steps & m.taken)
        if not (mirror := next(free, None)):
            mirrors.append(mirror := _Mirror(self._new_top(folder)))
        mirror.taken.add(path)
        mirror.above |= steps
        self.kept.append(path)
        return mirror.top + path

    def tops(self) -> list[bytes]:
        return [mirror.top for mirrors in self._mirrors.values() for mirror in mirrors]

    def discard(self) -> None:
        """After a restore that has failed."""
        for top in () if self.is_needed else self.tops():
            self._view.remove_tree(top)
            self._view.remove_if_empty(os.path.dirname(top))

    def _new_top(self, folder: bytes) -> bytes:
        self._view.make_folders(parent := os.path.join(folder, UNDONE))
        tops = (b"%s/%d" % (parent, number) for number in itertools.count(1))
        while True:
            with contextlib.suppress(FileExistsError):  # Another part may be at it too.
                self._view.do(os.mkdir, self._view.at(top := next(tops)), 0o700)
                return top
