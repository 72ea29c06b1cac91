"""Whether a job's own mounts cover anything that CRIU would load.

Outside a pod, CRIU is started by its path in the job's mount namespace, with capabilities. A user
cannot mount there, but a setuid sandbox does it for them, wherever they ask. Comparing the files
would not do: a folder of the user's can show the right ones now and others in a moment. So it is
the mounts that are compared, and those the user cannot change.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from reprise_agent.compat.identity import opened
from reprise_agent.criu import plugins
from reprise_agent.criu.program import SEARCH_PATH, Criu
from reprise_agent.linux import namespaces
from reprise_agent.linux.entry import CONTAINER_CURE, Entry, privileged
from reprise_core.linux.mounts import mounts
from reprise_core.linux.native import NATIVE
from reprise_proto.errors import Cause, RepriseError

_LOADERS = (
    *("/etc/ld.so.preload", "/etc/ld.so.cache"),
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/local/lib64"),
)
_PROC = Path("/proc")

Identity = tuple[int, int] | None


def refuse_shadowing_mounts(entry: Entry, criu: Criu, folder: Path) -> None:
    """`folder` is the agent's own, beside which the keeper mounts."""
    if entry.mounts is None or not (privileged() and entry.user.uid):
        return
    given = map(Path, [*filter(os.path.isabs, criu.command), *_LOADERS, *SEARCH_PATH.split(":")])
    needed = {path for name in (*given, NATIVE, plugins.FOLDER, folder) for path in _via(name)}
    with opened(bytes(_PROC), os.O_PATH) as proc:
        shown = namespaces.inside(entry.mounts, lambda: dict(_shown(needed, proc)))
    for path in (path for path, identity in shown.items() if identity != _identity(path)):
        raise RepriseError(
            f"the job has a {path} of its own, from which root's agent cannot load CRIU.",
            f"Start it without that mount.\n{CONTAINER_CURE}",
            Cause.PERMISSION_DENIED,
        )


def _via(name: Path) -> Iterator[Path]:
    """Each link that is followed on the way to it, and then where it is."""
    reached, rest = Path("/"), name.parts[1:]
    for number, part in enumerate(rest):
        if (step := reached / part).is_symlink():
            yield step
            if not step.exists():  # It may be a loop.
                return
            yield from _via(Path(reached, os.readlink(step), *rest[number + 1 :]))
            return
        reached = reached.parent if part == ".." else step
    yield reached


def _shown(needed: set[Path], proc: int) -> Iterator[tuple[Path, Identity]]:
    """The places where a mount decides what is needed, and what they hold in this namespace."""
    os.fchdir(proc)  # The agent's own. The job's may be anything.
    kinds = {mount.point: mount.kind for mount in reversed(mounts(Path(), "thread-self"))}
    above = {folder for path in needed for folder in path.parents}
    if kinds.get(_PROC) != "proc":  # CRIU finds its own folder there.
        yield _PROC, None
    for point, kind in kinds.items():
        if point in above and kind == "tmpfs" and _is_roots_alone(point):
            # As the keeper's copy of a folder, in which only the entries matter.
            entries = (path for path in above | needed if path.parent == point)
            yield from ((path, _identity(path)) for path in entries)
        elif point in above or not needed.isdisjoint([point, *point.parents]):
            yield point, _identity(point)


def _is_roots_alone(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == 0 and not status.st_mode & 0o022


def _identity(path: Path) -> Identity:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    except OSError:  # A user's FUSE mount refuses even root.
        return -1, -1
    return status.st_dev, status.st_ino
