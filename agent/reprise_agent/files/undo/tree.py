"""The job's files as they were at some earlier time, laid over the files as they are."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

from reprise_agent.files.undo.contents import Contents, Piece
from reprise_agent.files.view import View


@dataclass(eq=False)
class Inode:
    number: int
    mode: int
    mtime: int = 0
    contents: Contents = field(default_factory=Contents)
    target: bytes = b""
    path: bytes = b""
    """One that it has now. Empty if it has to be made."""
    status: os.stat_result | None = None
    folder: bytes = b""
    """Of a log that tells of it, once one has."""
    only_appended: bool = True
    is_past: bool = False
    """It has been taken back through some of the job's changes."""
    stays: bool = False
    """As it is, since somebody else has changed it."""
    is_passing: bool = False
    """The job made it after the checkpoint, so it has no earlier contents."""

    @property
    def has_aliases(self) -> bool:
        return bool(stat.S_ISREG(self.mode) and self.status and self.status.st_nlink > 1)


@dataclass(eq=False)
class Name:
    inode: Inode
    path: bytes = b""
    """Where it is now. Empty if nowhere."""
    home: tuple["Name", bytes] | None = None
    """Its folder and its name there, now."""
    place: tuple["Name", bytes] | None = None
    """The same at the earlier time."""
    children: dict[bytes, "Name | None"] = field(default_factory=dict)
    folder: bytes = b""
    """Of a log on its file system."""

    def earlier_path(self) -> bytes | None:
        steps, name = [], self
        while name.place:
            name, step = name.place
            steps.append(step)
        return b"/" + b"/".join(reversed(steps)) if name.path == b"/" else None


class Tree:
    def __init__(self, view: View) -> None:
        self._view = view
        self._root = Name(Inode(0, stat.S_IFDIR), b"/")
        self._inodes: dict[tuple[int, int], Inode] = {}
        self.moved: dict[Name, None] = {}
        """The names that have been put or taken."""

    def find(self, path: bytes) -> Name | None:
        name: Name | None = self._root
        for step in filter(None, path.split(b"/")):
            name = name and self._child(name, step)
        return name

    def children(self, folder: Name) -> Iterator[tuple[bytes, Name]]:
        for path, status in self._view.entries(folder.path) if folder.path else ():
            if os.path.basename(path) not in folder.children:
                self._add(folder, path, status)
        return ((step, name) for step, name in list(folder.children.items()) if name)

    def put(self, name: Name, path: bytes, log_folder: bytes) -> bool:
        """False if there is no folder for it."""
        folder, step = self.find(os.path.dirname(path)), os.path.basename(path)
        if not (folder and stat.S_ISDIR(folder.inode.mode)):
            return False
        self.take(name, log_folder)
        name.place, folder.children[step] = (folder, step), name
        return True

    def take(self, name: Name, log_folder: bytes) -> None:
        if name.place and name.place[0].children[name.place[1]] is name:
            name.place[0].children[name.place[1]] = None
        name.place, name.folder, self.moved[name] = None, log_folder, None

    def inode_at(self, path: bytes, status: os.stat_result) -> Inode:
        if (key := (status.st_dev, status.st_ino)) not in self._inodes:
            inode = Inode(
                status.st_ino, status.st_mode, status.st_mtime_ns, path=path, status=status
            )
            if stat.S_ISREG(status.st_mode):
                inode.contents = Contents([Piece(status.st_size, path)])
            self._inodes[key] = inode
        return self._inodes[key]

    def inodes(self) -> list[Inode]:
        """Those that there are now."""
        return list(self._inodes.values())

    def _child(self, folder: Name, step: bytes) -> Name | None:
        if step not in folder.children:
            folder.children[step], path = None, os.path.join(folder.path, step)
            real = folder.path and stat.S_ISDIR(folder.inode.mode)
            if real and (status := self._view.status(path)):
                self._add(folder, path, status)
        return folder.children[step]

    def _add(self, folder: Name, path: bytes, status: os.stat_result) -> None:
        place = (folder, os.path.basename(path))
        folder.children[place[1]] = Name(self.inode_at(path, status), path, place, place)
