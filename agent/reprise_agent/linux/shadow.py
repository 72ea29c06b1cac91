"""A mount namespace that shows a user's files as they are, and keeps every write to itself.

Each folder of the root, and each mount below, is covered by an overlay whose upper layer is in
memory. An overlay has inodes of its own, so a lock, a FIFO or a socket's name in it leads to nobody
outside. The root directory stays the same one, read-only, since CRIU is loaded from it.

It gives the user no right. Only what they can reach is shown, at the same path and with the same
owners and modes; no path is followed through a link; and a file server is asked in their name.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from reprise_agent.linux import namespaces
from reprise_agent.linux.credentials import User, acting_as
from reprise_core.linux import syscalls
from reprise_core.linux.mounts import mounts

_ROOT, _PROC, _SYS, _TERMINALS = map(Path, ("/", "/proc", "/sys", "/dev/pts"))
_DEVICES = [Path("/dev", n) for n in ("null", "zero", "full", "random", "urandom", "tty", "fuse")]
_INERT = os.ST_NOSUID | os.ST_NODEV
_ACL = "system.posix_acl_access"
_ALL_CAPABILITIES = (1 << 64) - 1


@dataclass(frozen=True)
class Shadow:
    namespace: int
    shown: dict[Path, bool]
    """For each mount. One that takes no overlay looks empty."""

    def hider(self, path: Path) -> Path | None:
        """The mount that holds `path`, if it is not shown."""
        holder = _holder(self.shown, path)
        return holder if holder and not self.shown[holder] else None


def new_shadow(like: int, user: User, stage: Path, size: int) -> Shadow:
    """Of the mount namespace `like`. `stage` is an empty folder, and `size` bounds the writes."""

    def build() -> dict[Path, bool]:
        if not os.path.samestat(own_root, _ROOT.stat()):  # Somebody else has furnished it.
            raise OSError(errno.EPERM, "the caller has a root directory of its own")
        syscalls.make_mounts_private()
        with contextlib.ExitStack() as stack:
            return _Builder(user, stack).build(stage, size)

    own_root = _ROOT.stat()
    return Shadow(*namespaces.copy_mounts(like, build))


class _Builder:
    def __init__(self, user: User, stack: contextlib.ExitStack) -> None:
        self._user = user
        self._stack = stack
        self._shown: dict[Path, bool] = {}

    def build(self, stage: Path, size: int) -> dict[Path, bool]:
        kinds = {mount.point: mount.kind for mount in reversed(mounts(Path(), "thread-self"))}
        special = (_PROC, _SYS, _TERMINALS)
        covered = sorted(
            path
            for path in {*_ROOT.iterdir(), *kinds} - {_ROOT}
            if not any(map(path.is_relative_to, special))
        )
        sources = {path: self._source(path) for path in covered if kinds.get(path) != "autofs"}
        devices = {path: self._open(path) for path in _DEVICES if path.exists()}
        self._null = devices[_DEVICES[0]]
        syscalls.mount("tmpfs", str(stage), _INERT, f"mode=0700,size={size}")
        layers = Path(_named(self._open(stage)))
        with self._as_mounter():
            for number, path in enumerate(covered):
                self._cover(path, sources.get(path), layers / str(number))
        for path, device in devices.items():
            syscalls.bind_mount(_named(device), _named(self._open(path)))
        syscalls.mount("devpts", str(_TERMINALS), os.ST_NOSUID, "newinstance,ptmxmode=0666")
        syscalls.bind_mount(str(_TERMINALS / "ptmx"), "/dev/ptmx")
        for path in (_ROOT, *(point for point in kinds if point.is_relative_to(_SYS))):
            with _unless_covered():
                syscalls.restrict_mount(str(path), _INERT | os.ST_RDONLY)
        return self._shown

    def _source(self, path: Path) -> int | None:
        with contextlib.suppress(OSError), acting_as(self._user):
            return self._open(path)
        return None

    def _cover(self, path: Path, source: int | None, layer: Path) -> None:
        if (
            source is not None
            and (holder := _holder(self._shown, path))
            and not self._shown[holder]
        ):
            self._make_way(holder, path)
        try:
            target = self._open(path)
        except OSError as error:  # A later mount covers it, or nobody can reach it.
            if path.parent == _ROOT and error.errno != errno.ENOENT:
                raise  # Nothing covers this one, and it may come back.
            return
        mode = os.fstat(target).st_mode
        if stat.S_ISDIR(mode):
            self._shown[path] = source is not None and self._overlay(source, target, layer)
            if not self._shown[path]:
                syscalls.mount("tmpfs", _named(target), _INERT, "mode=0755,uid=0,gid=0,size=1m")
        elif source is not None and stat.S_ISREG(os.fstat(source).st_mode):
            flags = _INERT | os.ST_RDONLY | os.fstatvfs(source).f_flag & os.ST_NOEXEC
            syscalls.bind_mount(_named(source), _named(target))
            syscalls.restrict_mount(_named(self._open(path)), flags)
        elif not stat.S_ISLNK(mode):
            syscalls.bind_mount(_named(self._null), _named(target))

    def _overlay(self, source: int, target: int, layer: Path) -> bool:
        upper, work = layer / "upper", layer / "work"
        try:
            for folder in (layer, upper, work):
                folder.mkdir()
            _liken(upper, source)
            kept = os.fstatvfs(source).f_flag & (os.ST_RDONLY | os.ST_NOEXEC)
            folders = f"lowerdir={_named(source)},upperdir={upper},workdir={work}"
            options = f"{folders},index=off,metacopy=off,redirect_dir=on"
            syscalls.mount("overlay", _named(target), _INERT | kept, options)
        except OSError:
            return False
        return True

    def _make_way(self, holder: Path, path: Path) -> None:
        """For a mount inside one that is hidden, as a home is inside an automounter's."""
        folder = self._open(holder)
        for name in path.relative_to(holder).parts:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=folder)
                os.chown(name, 0, 0, dir_fd=folder)
            folder = self._step(name, folder)

    def _open(self, path: Path) -> int:
        handle = None
        for name in path.parts:
            handle = self._step(name, handle)
        assert handle is not None
        return handle

    def _step(self, name: str, folder: int | None) -> int:
        handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        self._stack.callback(os.close, handle)
        return handle

    @contextlib.contextmanager
    def _as_mounter(self) -> Iterator[None]:
        """An overlay checks each caller's rights, and then acts with its mounter's. Those are the
        user's ids, for file servers, and root's capabilities, to copy root's folders up.
        """
        with acting_as(self._user):
            held = syscalls.set_thread_capabilities(_ALL_CAPABILITIES)
            try:
                yield
            finally:
                syscalls.set_thread_capabilities(held)


def _holder(points: Container[Path], path: Path) -> Path | None:
    return next((folder for folder in path.parents if folder in points), None)


def _liken(upper: Path, source: int) -> None:
    """An overlay's root has the rights of its upper folder."""
    status = os.fstat(source)
    os.chown(upper, status.st_uid, status.st_gid)
    os.chmod(upper, stat.S_IMODE(status.st_mode))
    try:
        acl = os.getxattr(_named(source), _ACL)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
    else:
        os.setxattr(upper, _ACL, acl)


@contextlib.contextmanager
def _unless_covered() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EINVAL):
            raise


def _named(fd: int) -> str:
    return f"self/fd/{fd}"
