"""A store in a directory, which may be shared and is always under its user's control.

Every operation has the owner's rights. Below the root no link is followed and only regular files
are read. Nothing depends on locks, which network file systems fake or lack: create-if-absent is
`link`, which is atomic on all of them.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from reprise_agent.linux.credentials import User, acting_as
from reprise_agent.store.failures import explain
from reprise_agent.store.protocol import UNFINISHED, Buffer, Missing, damaged, steps_of
from reprise_agent.store.transfer import transfer
from reprise_core.linux import syscalls
from reprise_proto.errors import Cause, RepriseError

_MOST_NAMES = 1_000_000
_TRIES = 3


class DirectoryStore:
    def __init__(self, root: str, owner: User) -> None:
        self.location = os.path.join(os.getcwd(), root) if root[:1] != "/" else root
        self.location = self.location.rstrip("/") or "/"
        self._owner = owner
        self._real_root: str | None = None
        self._mapped_uid: int | None = None

    def put(self, key: str, buffers: Iterable[Buffer]) -> None:
        with (
            self._explained("write", key),
            self._folder_of(key, make=True) as (folder, name),
            _draft(folder, name, buffers) as draft,
        ):
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            _sync_folder(folder)

    def create(self, key: str, data: bytes) -> bool:
        with self._explained("write", key):
            for _ in range(_TRIES - 1):
                # The winner of a race may sweep the loser's draft away.
                with suppress(FileNotFoundError):
                    return self._link(key, data)
            return self._link(key, data)

    def get(self, key: str, offset: int, into: memoryview) -> int:
        with self._explained("read", key):
            try:
                return self._read(key, offset, into)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
            return self._read(key, offset, into)  # Another NFS client had just replaced it.

    def list(self, folder: str) -> list[str]:
        names = []
        with (
            self._explained("list", folder),
            suppress(FileNotFoundError),
            self._folder_of(folder) as (descriptor, _),
        ):
            readable = os.open(".", os.O_RDONLY, dir_fd=descriptor)
            with _closing(readable), os.scandir(readable) as entries:
                for entry in entries:
                    names.append(entry.name + "/" * entry.is_dir(follow_symlinks=False))
                    if len(names) > _MOST_NAMES:
                        raise damaged(self, folder, "it holds over a million files")
        return sorted(names)

    def delete(self, key: str) -> None:
        with (
            self._explained("delete", key),
            suppress(FileNotFoundError),
            self._folder_of(key.removesuffix("/")) as (folder, name),
        ):
            try:
                (os.rmdir if key.endswith("/") else os.unlink)(name, dir_fd=folder)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise

    def _link(self, key: str, data: bytes) -> bool:
        with (
            self._folder_of(key, make=True) as (folder, name),
            _draft(folder, name, [data]) as draft,
        ):
            try:
                os.link(draft, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
            except FileExistsError:
                # NFS says this too when it repeats a request that had succeeded.
                if os.stat(draft, dir_fd=folder, follow_symlinks=False).st_nlink < 2:
                    return False
            except OSError as error:
                if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise RepriseError(
                        f"the store {self.location} has no hard links, which keep two copies of "
                        "a job apart.",
                        "Name a directory on another file system with --store.",
                    ) from None
                raise
            _sync_folder(folder)
            return True

    def _read(self, key: str, offset: int, into: memoryview) -> int:
        try:
            with self._folder_of(key) as (folder, name):
                if not stat.S_ISREG(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode):
                    raise damaged(self, key, "it is not a regular file")
                # The flags and the second look cover a swap since the first.
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
                file = os.open(name, flags, dir_fd=folder)
        except FileNotFoundError:
            raise Missing(f"{self.location}/{key} is missing.", cause=Cause.NOT_FOUND) from None
        with _closing(file):
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise damaged(self, key, "it is not a regular file")
            return transfer(file, offset, into, write=False)

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            with acting_as(self._owner):
                yield
        except OSError as error:
            raise explain(error, action, self.location, key, self._owner.uid) from None

    @contextmanager
    def _folder_of(self, key: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
        *folders, name = steps_of(key)
        # Links in the root are resolved as text and the result is walked. The kernel would follow
        # /proc/self/fd/N, for this process, to places that the owner cannot reach.
        root = self._real_root or os.path.realpath(self.location)
        descriptor = os.open("/", os.O_PATH)
        try:
            for step in filter(None, root.split("/")):
                descriptor = _descend(descriptor, step, os.O_PATH, 0o755 if make else None)
            self._real_root = root
            for depth, step in enumerate(folders):
                # A real open makes NFS look again, and see what other nodes wrote.
                descriptor = _descend(descriptor, step, os.O_RDONLY, 0o700 if make else None)
                if depth == 0:
                    self._check_owner(descriptor, step)
            yield descriptor, name
        finally:
            os.close(descriptor)

    def _check_owner(self, folder: int, name: str) -> None:
        """Anyone can make a folder in a shared root, under any name."""
        found = os.fstat(folder).st_uid
        if found not in (self._owner.uid, self._mapped_uid):
            self._mapped_uid = _uid_of_files_beside(folder)
        if found not in (self._owner.uid, self._mapped_uid):
            raise RepriseError(
                f"{self.location}/{name} belongs to user {found}, not to user {self._owner.uid}.",
                "Have it removed, or name another directory with --store.",
                Cause.PERMISSION_DENIED,
            )


def _uid_of_files_beside(folder: int) -> int | None:
    """An EFS access point gives all new files one owner, and root_squash does so to root's."""
    with (
        suppress(OSError),
        _closing(os.open("..", os.O_PATH, dir_fd=folder)) as root,
        _draft(root, ".owner", []) as draft,
    ):
        return os.stat(draft, dir_fd=root, follow_symlinks=False).st_uid
    return None


def _descend(parent: int, name: str, access: int, mode: int | None) -> int:
    """Trade a folder's descriptor for its child's, making the child if there is a `mode`."""
    flags = access | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        child = os.open(name, flags, dir_fd=parent)
    except FileNotFoundError:
        if mode is None:
            syscalls.revalidate(parent)  # NFS may only remember that it was missing.
        else:
            with suppress(FileExistsError):
                os.mkdir(name, mode, dir_fd=parent)
            _sync_folder(parent)
        child = os.open(name, flags, dir_fd=parent)
    os.close(parent)
    return child


@contextmanager
def _draft(folder: int, name: str, buffers: Iterable[Buffer]) -> Iterator[str]:
    """The name of a durable file that holds `buffers`."""
    draft = f"{name}.{os.urandom(6).hex()}{UNFINISHED}"
    file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with _closing(file):
            size = 0
            for buffer in buffers:
                size += transfer(file, size, memoryview(buffer), write=True)
            os.fsync(file)
        yield draft
    finally:
        with suppress(OSError):  # It was renamed, or is garbage for a later sweep.
            os.unlink(draft, dir_fd=folder)


def _sync_folder(folder: int) -> None:
    try:
        with _closing(os.open(".", os.O_RDONLY, dir_fd=folder)) as readable:
            os.fsync(readable)
    except OSError as error:
        # Some network file systems have no such call, and a root may be writable but unreadable.
        if error.errno not in (errno.EINVAL, errno.EACCES):
            raise


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)
