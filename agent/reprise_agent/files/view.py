"""Files as the job sees them, used with its user's rights.

Rights are taken for one call at a time, since reading or writing the image starts threads.
"""

import contextlib
import errno
import hashlib
import itertools
import math
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import ParamSpec, TypeVar

from reprise_agent.files.skew import Skew
from reprise_agent.linux.attribute_cache import Revalidator
from reprise_agent.linux.credentials import User, acting_as, rooted_at
from reprise_agent.linux.entry import privileged
from reprise_core.linux import processes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_BLOCK = 1 << 20
_SAMPLE_BLOCK = 16 << 10
_SAMPLE_BLOCKS = 4
_MOST_NAMED = 10


class View:
    def __init__(self, root: int, user: User, apart: bool, arriving: bool) -> None:
        """`apart` says that the tree below `root` is not the agent's.

        `arriving` says that the job may have changed its files on another node just now.
        """
        self.user = user
        self.moved: dict[bytes, bytes] = {}
        """Folders that the job will see at another path than they have here, by that path."""
        self.nameless: dict[bytes, int] = {}
        """Descriptors of files that have no path, by one that stands in for it."""
        self._skews: dict[int, Skew] = {}
        self._probed: set[bytes] = set()
        self._revalidate = Revalidator().revalidate if arriving else lambda path: None
        self._inside = partial(rooted_at, root) if apart else contextlib.nullcontext
        self._prefix = b"" if apart else b"/proc/self/fd/%d" % root

    def do(
        self, action: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Paths among the arguments must come from `at`."""
        with acting_as(self.user), self._inside():
            return action(*args, **kwargs)

    def at(self, path: bytes) -> bytes:
        for seen, real in self.moved.items():
            if (path + b"/").startswith(seen + b"/"):
                return self._prefix + real + path[len(seen) :]
        return self._prefix + path

    def status(self, path: bytes) -> os.stat_result | None:
        if path in self.nameless:
            return self.do(os.fstat, self.nameless[path])
        try:
            return self.do(self._lstat, self.at(path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def _lstat(self, place: bytes) -> os.stat_result:
        self._revalidate(place)
        return os.lstat(place)

    def entries(
        self, folder: bytes, deadline: float = math.inf
    ) -> list[tuple[bytes, os.stat_result]]:
        """Empty if it cannot be read."""
        found = []
        with contextlib.suppress(OSError), acting_as(self.user), self._inside():
            self._revalidate(self.at(folder))
            for entry in os.scandir(self.at(folder)):
                if time.monotonic() > deadline:
                    break
                with contextlib.suppress(OSError):  # Another process has just removed it.
                    found.append((os.path.join(folder, entry.name), self._lstat(entry.path)))
        return sorted(found, key=lambda item: item[0])

    def may_write(self, folder: bytes) -> bool:
        """Not os.access, which under a root agent would ask for root."""
        try:
            self._probe(folder)
        except OSError as error:
            return error.errno in (errno.EDQUOT, errno.ENOSPC)
        return True

    def make_folders(self, path: bytes) -> None:
        """Private ones."""
        for folder in reversed([*itertools.takewhile(lambda p: not self.status(p), lineage(path))]):
            with contextlib.suppress(FileExistsError):
                self.do(os.mkdir, self.at(folder), 0o700)

    def move(self, source: bytes, target: bytes) -> None:
        """To a free path. Between file systems or quota trees, it is copied."""
        self.make_folders(os.path.dirname(target))
        try:
            self._move(source, target)
        except PermissionError:
            with self.unlocked([os.path.dirname(source), os.path.dirname(target)]):
                mode = self.do(os.lstat, self.at(source)).st_mode
                if stat.S_ISDIR(mode):  # Its entry ".." changes.
                    self.do(os.chmod, self.at(source), mode | stat.S_IRWXU)
                self._move(source, target)
                if stat.S_ISDIR(mode):
                    self.do(os.chmod, self.at(target), mode)

    def _move(self, source: bytes, target: bytes) -> None:
        try:
            self.do(os.rename, self.at(source), self.at(target))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self.remove_tree(draft := os.path.join(os.path.dirname(target), b".reprise-moving"))
            self.do(shutil.move, os.fsdecode(self.at(source)), os.fsdecode(self.at(draft)))
            self.do(os.rename, self.at(draft), self.at(target))

    def remove_tree(self, path: bytes) -> None:
        if (status := self.status(path)) and stat.S_ISDIR(status.st_mode):
            if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                self.do(os.chmod, self.at(path), stat.S_IRWXU)
            for inner, _ in self.entries(path):
                self.remove_tree(inner)
            self.do(os.rmdir, self.at(path))
        elif status:
            self.do(os.unlink, self.at(path))

    def remove_if_empty(self, folder: bytes) -> None:
        with contextlib.suppress(OSError):
            self.do(os.rmdir, self.at(folder))

    @contextlib.contextmanager
    def unlocked(self, paths: Iterable[bytes]) -> Iterator[None]:
        """Inside, the user has all rights to those that are their own."""
        with contextlib.ExitStack() as stack:
            for place in map(self.at, paths):
                with contextlib.suppress(OSError):
                    mode = self.do(os.stat, place).st_mode
                    self.do(os.chmod, place, mode | stat.S_IRWXU)
                    stack.callback(self.do, os.chmod, place, mode)
            yield

    @contextlib.contextmanager
    def opened_folder(self, path: bytes) -> Iterator[int]:
        fd = self.do(os.open, self.at(path), os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield fd
        finally:
            os.close(fd)

    def changed_since(self, path: bytes, status: os.stat_result, moment_ns: int) -> bool:
        """Whether it may have. The moment is by this node's clock."""
        return self.skew(path, status.st_dev).may_be_after(status.st_ctime_ns, moment_ns)

    def skew(self, path: bytes, device: int) -> Skew:
        """Of the file system that holds `path`, by a file that is made beside it."""
        folder = os.path.dirname(path)
        if device not in self._skews and folder not in self._probed:
            self._probed.add(folder)
            with contextlib.suppress(OSError):
                before, probe = time.time_ns(), self._probe(folder)
                if probe.st_dev == device:
                    self._skews[device] = Skew.measured(before, probe.st_ctime_ns, time.time_ns())
        return self._skews.get(device, Skew())

    def _probe(self, folder: bytes) -> os.stat_result:
        """Of a new file there, which is gone again."""
        name = None
        try:
            fd = self.do(os.open, self.at(folder), os.O_TMPFILE | os.O_WRONLY, 0o600)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:  # As on NFS, Lustre and most of FUSE.
                raise
            name = self.at(os.path.join(folder, b".reprise-" + os.urandom(8).hex().encode()))
            fd = self.do(os.open, name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
        try:
            return self.do(os.fstat, fd)
        finally:
            os.close(fd)
            if name:
                self.do(os.unlink, name)

    @contextlib.contextmanager
    def opened(self, path: bytes, flags: int = os.O_RDONLY) -> Iterator[int]:
        """A regular file. One that is created is private until it is given a mode."""
        status = self.status(path)
        if status and not stat.S_ISREG(status.st_mode):  # Opening a device can have effects.
            raise OSError(0, "it is not a regular file")
        flags |= os.O_NONBLOCK | os.O_NOCTTY
        if path in self.nameless:
            with acting_as(self.user):
                fd = os.open(f"/proc/self/fd/{self.nameless[path]}", flags)
        else:
            fd = self.do(os.open, self.at(path), flags | os.O_NOFOLLOW, 0o600)
        try:
            yield fd
        finally:
            os.close(fd)

    def write(self, fd: int, offset: int, chunks: Iterable[bytes | memoryview]) -> int:
        """Returns the offset after the last byte."""
        for chunk in chunks:
            done = 0
            while done < len(chunk):
                done += self.do(os.pwrite, fd, memoryview(chunk)[done:], offset + done)
            offset += done
        return offset

    def data_ranges(self, fd: int, start: int, end: int) -> Iterator[tuple[int, int]]:
        """What is no hole. Unlike a read, this asks a file server with the thread's rights."""
        while start < end:
            try:
                with acting_as(self.user):
                    start = os.lseek(fd, start, os.SEEK_DATA)
                    hole = min(end, os.lseek(fd, start, os.SEEK_HOLE))
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return
            if start < hole:
                yield start, hole
            start = max(start, hole)


@contextlib.contextmanager
def view_of(pid: int, user: User, *, arriving: bool = False) -> Iterator[View]:
    root = os.open(f"/proc/{pid}/root", os.O_PATH | os.O_DIRECTORY)
    try:
        foreign = privileged() and processes.file_tree(pid) != processes.file_tree(os.getpid())
        yield View(root, user, user.confined or foreign, arriving)
    finally:
        os.close(root)


def blocks(fd: int, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    while block := os.pread(fd, _BLOCK if end is None else min(_BLOCK, end - start), start):
        start += len(block)
        yield block


def sample(fd: int, size: int) -> bytes:
    """Stands for the first `size` bytes of a file that is too large to read."""
    length, digest = min(size, _SAMPLE_BLOCK), hashlib.blake2b(digest_size=16)
    for offset in sorted(
        {(size - length) * n // (_SAMPLE_BLOCKS - 1) for n in range(_SAMPLE_BLOCKS)}
    ):
        digest.update(os.pread(fd, length, offset))
    return digest.digest()


def shown(path: bytes) -> str:
    return path.decode(errors="backslashreplace")


def few(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MOST_NAMED
    return [*lines[:_MOST_NAMED], *([f"And likewise {more} more."] if more > 0 else [])]


def lineage(path: bytes) -> Iterator[bytes]:
    """The path, and each folder above it but the root."""
    while path.strip(b"/"):
        yield path
        path = os.path.dirname(path)
