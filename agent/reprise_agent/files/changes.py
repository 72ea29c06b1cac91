"""Changes to a user's files that lose no byte, and that are taken back if the restore fails."""

import contextlib
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import Self

from reprise_agent.files.view import View, blocks
from reprise_proto.v1.process_pb2 import SavedFile

_LONGEST_STEM = 230


class Changes:
    def __init__(self, view: View, author: str) -> None:
        """`author` is the same at each restore of a job's part, and no other's."""
        self._view = view
        self._drafts = b".reprise-%s-" % hashlib.sha256(author.encode()).hexdigest()[:12].encode()
        self._swept: set[bytes] = set()
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        while error and self._undo:
            with contextlib.suppress(OSError):  # The bytes are then still in the file beside.
                self._undo.pop()()

    def create(self, file: SavedFile, path: bytes, chunks: Iterable[memoryview]) -> None:
        """Under a draft's name first, or a crash would leave half a file that passes for whole."""
        view, place = self._view, self._view.at(path)
        if stat.S_ISDIR(file.mode):
            self._make_folder(path)
            return
        self._make_folder(os.path.dirname(path))
        if stat.S_ISLNK(file.mode):
            view.do(os.symlink, file.target, place)
        elif stat.S_ISFIFO(file.mode):
            view.do(os.mkfifo, place)
        else:
            self._write_new(path, chunks)
        self._undo.append(lambda: view.do(os.unlink, place))
        self.stamp(file, path)

    def link(self, existing: bytes, path: bytes) -> None:
        view = self._view
        view.do(os.link, view.at(existing), view.at(path))
        self._undo.append(lambda: view.do(os.unlink, view.at(path)))

    def stamp(self, file: SavedFile, path: bytes) -> None:
        place = self._view.at(path)
        if not stat.S_ISLNK(file.mode):
            self._view.do(os.chmod, place, stat.S_IMODE(file.mode))
        self._view.do(os.utime, place, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)

    def move_aside(self, path: bytes) -> bytes:
        view, beside = self._view, self._beside(path)
        view.do(os.rename, view.at(path), view.at(beside))
        self._undo.append(lambda: view.do(os.rename, view.at(beside), view.at(path)))
        return beside

    def overwrite(self, path: bytes, chunks: Iterable[memoryview]) -> bytes:
        """In place, for the sake of its other names and of those who have it open."""
        self._keep_time(path)
        beside = self._save(path, 0, None)
        self._undo.append(lambda: self._return(beside, path, 0))
        with self._view.opened(path, os.O_WRONLY) as fd:
            self._view.do(os.ftruncate, fd, self._view.write(fd, 0, chunks))
        return beside

    def cut(self, path: bytes, start: int, end: int) -> bytes:
        """What follows `end` moves up."""
        self._keep_time(path)
        view, beside = self._view, self._save(path, start, end)
        with view.opened(path, os.O_RDWR) as fd:
            later = b"".join(blocks(fd, end))
            self._undo.append(lambda: self._return(beside, path, start, later))
            view.do(os.ftruncate, fd, view.write(fd, start, [later]))
        return beside

    def discard(self, beside: bytes) -> None:
        """Only once nothing is to be taken back."""
        self._view.do(os.unlink, self._view.at(beside))

    def _keep_time(self, path: bytes) -> None:
        """The next try tells by it whether the job could have been the last to write."""
        view, place = self._view, self._view.at(path)
        status = view.do(os.lstat, place)
        times = (status.st_atime_ns, status.st_mtime_ns)
        self._undo.append(lambda: view.do(os.utime, place, ns=times, follow_symlinks=False))

    def _make_folder(self, path: bytes) -> None:
        view = self._view
        if not view.status(path):
            self._make_folder(os.path.dirname(path))
            view.do(os.mkdir, view.at(path), 0o700)
            self._undo.append(lambda: view.do(os.rmdir, view.at(path)))

    def _save(self, path: bytes, start: int, end: int | None) -> bytes:
        beside = self._beside(path)
        with self._view.opened(path) as fd:
            self._write_new(beside, blocks(fd, start, end))
        return beside

    def _return(self, beside: bytes, path: bytes, start: int, later: bytes = b"") -> None:
        view = self._view
        with view.opened(beside) as source, view.opened(path, os.O_WRONLY) as fd:
            view.do(os.ftruncate, fd, view.write(fd, start, [*blocks(source), later]))
            os.fsync(fd)
        view.do(os.unlink, view.at(beside))

    def _write_new(self, path: bytes, chunks: Iterable[bytes | memoryview]) -> None:
        view, draft = self._view, self.new_draft(os.path.dirname(path))
        try:
            with view.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                view.write(fd, 0, chunks)
                if is_beside(path):
                    os.fsync(fd)  # It is about to be the only copy.
            view.do(os.rename, view.at(draft), view.at(path))
        except BaseException:
            with contextlib.suppress(OSError):
                view.do(os.unlink, view.at(draft))
            raise

    def new_draft(self, folder: bytes) -> bytes:
        """A free name. Removes the drafts that a restore which was killed has left there."""
        view = self._view
        if folder not in self._swept:
            self._swept.add(folder)
            with contextlib.suppress(OSError):  # It may be writable and not readable.
                for name in view.do(os.listdir, view.at(folder)):
                    if name.startswith(self._drafts):
                        view.do(os.unlink, view.at(os.path.join(folder, name)))
        return os.path.join(folder, self._drafts + os.urandom(6).hex().encode())

    def _beside(self, path: bytes) -> bytes:
        folder, name = os.path.split(path)
        stem = os.path.join(folder, name[:_LONGEST_STEM])
        names = (b"%s.reprise-%d" % (stem, number) for number in itertools.count(1))
        return next(free for free in names if not self._view.status(free))


def is_beside(path: bytes) -> bool:
    """Or a draft."""
    return bool(re.search(rb"(\.reprise-\d+|/\.reprise-[0-9a-f-]+)\Z", path))
