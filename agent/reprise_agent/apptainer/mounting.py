"""Showing a container's mounts in the job's namespace, where only its user can reach them."""

import contextlib
import os
import struct
from functools import partial
from pathlib import Path

from reprise_agent.files.containers import Binds
from reprise_agent.linux import namespaces
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import namespace
from reprise_core.linux import processes, syscalls
from reprise_core.linux.processes import Process

_OWNER, _USER, _GROUP, _MASK, _OTHERS = 1, 2, 4, 16, 32
_NOBODY = 2**32 - 1


def containers_folder(agents: Path) -> bytes:
    return os.fsencode(f"{agents}{processes.CONTAINERS}"[:-1])


def new_root(agents: Path, user: User) -> bytes:
    return b"%s/%d/%s" % (containers_folder(agents), user.uid, os.urandom(6).hex().encode())


def hide_others(beside: Process, user: User, root: bytes) -> None:
    """For a restore, whose containers' paths may be those of another copy of the job."""
    with open(_mounts_of(beside)) as mounts:

        def cover() -> None:
            folder = _users_folder(user, root)
            syscalls.mount("tmpfs", os.fsdecode(folder), os.ST_NOSUID | os.ST_NODEV, "mode=700")
            # Apptainer may mount a /proc only beside one in which nothing is covered, and the
            # job's has CRIU's memory covered. Nobody but root can reach this one.
            os.mkdir(folder + b"/closed", 0o700)
            os.mkdir(whole := os.fsdecode(folder + b"/closed/proc"))
            syscalls.bind_mount("/proc", whole)

        namespaces.inside(mounts.fileno(), cover)


def attach(holder: Process, beside: Process, user: User, root: bytes) -> None:
    with contextlib.ExitStack() as stack:
        trees = {root: _clone(holder, "/", stack)}
        if namespace(holder.pid, "pid") != namespace(beside.pid, "pid"):  # The job's ids stay.
            trees[root + b"/proc"] = _clone(beside, "/proc", stack)

        def show() -> None:
            _users_folder(user, root)
            os.mkdir(root)
            for target, tree in trees.items():
                syscalls.attach_tree(tree, target)

        stack.callback(os.close, mounts := _mounts_of(beside))
        namespaces.inside(mounts, show)
        namespaces.inside(mounts, partial(_write_list, root, Binds([root], beside.pid)))


def _write_list(root: bytes, binds: Binds) -> None:
    with open(root + b".binds", "xb") as listing:
        os.fchmod(listing.fileno(), 0o644)
        listing.write(bytes(binds))


def detach(beside: Process, root: bytes) -> None:
    """Removing its folder takes it out of the namespaces that have copied it, too."""

    def remove() -> None:
        with contextlib.suppress(OSError):
            syscalls.detach_tree(root)
        with contextlib.suppress(OSError):
            os.rmdir(root)
        with contextlib.suppress(OSError):
            os.unlink(root + b".binds")

    if not beside.alive():
        return remove()
    with contextlib.suppress(OSError), open(_mounts_of(beside)) as mounts:
        namespaces.inside(mounts.fileno(), remove)
    return None


def _clone(process: Process, path: str, stack: contextlib.ExitStack) -> int:
    """From a copy of its namespace, so that nothing done to the clone reaches the original."""

    def cloned() -> int:
        syscalls.make_mounts_follow()
        syscalls.make_bindable(path)
        return syscalls.clone_tree(path)

    stack.callback(os.close, original := _mounts_of(process))
    copy, tree = namespaces.copy_mounts(original, cloned)
    stack.callback(os.close, copy)
    stack.callback(os.close, tree)
    return tree


def _mounts_of(process: Process) -> int:
    """Its user may have ended it, and its id may then be another's."""
    mounts = namespaces.opened(process.pid, "mnt")
    if not process.alive():
        os.close(mounts)
        raise ProcessLookupError(0, "its process has ended")
    return mounts


def _users_folder(user: User, root: bytes) -> bytes:
    """It stays root's, so that the user can put no link there."""
    folder = os.path.dirname(root)
    for path, mode in ((os.path.dirname(folder), 0o711), (folder, 0o700)):
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.chmod(path, mode)
    rights = [(_OWNER, 7, _NOBODY), (_USER, 5, user.uid), (_GROUP, 0, _NOBODY)]
    rights += [(_MASK, 5, _NOBODY), (_OTHERS, 0, _NOBODY)]
    entries = b"".join(struct.pack("<HHI", *entry) for entry in rights)
    os.setxattr(folder, "system.posix_acl_access", struct.pack("<I", 2) + entries)
    return folder
