"""Using files with a user's rights, from a process that is root.

Only the calling thread changes, and only its file ids. The process stays root's, so the user can
neither trace it nor signal it, and the keys in its memory stay out of reach.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from reprise_core.linux import syscalls


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: tuple[int, ...]
    bounds: int | None = None
    """Of a user who is confined to a root directory: the capabilities that root has there."""

    @property
    def confined(self) -> bool:
        return self.bounds is not None

    @property
    def all_powerful(self) -> bool:
        return self.uid == 0 and not self.confined

    @property
    def capabilities(self) -> int:
        """Those that it has where it is confined."""
        return 0 if self.uid else self.bounds or 0

    @classmethod
    def current(cls) -> "User":
        return cls(os.geteuid(), os.getegid(), tuple(sorted(os.getgroups())))


_SYS_RESOURCE = 24
"""Outlasts a change of file ids, and lets root exceed the user's quota."""

_SYS_CHROOT, _DAC_READ_SEARCH = 1 << 18, 1 << 2

_thread = threading.local()


@contextmanager
def acting_as(user: User) -> Iterator[None]:
    """A thread started inside would keep the user's rights for good: start none."""
    own = User.current()
    if own.uid != 0 or user.all_powerful or getattr(_thread, "user", None) == user:
        yield
        return
    with ExitStack() as stack:
        exempt = syscalls.set_thread_capability(_SYS_RESOURCE, False)
        stack.callback(syscalls.set_thread_capability, _SYS_RESOURCE, exempt)
        stack.callback(syscalls.set_thread_groups, own.groups)
        stack.callback(syscalls.set_thread_file_ids, own.uid, own.gid)
        syscalls.set_thread_groups(user.groups)
        syscalls.set_thread_file_ids(user.uid, user.gid)
        if user.confined:
            held = syscalls.set_thread_capabilities(user.capabilities)
            stack.callback(syscalls.set_thread_capabilities, held)
        _thread.user = user
        stack.callback(setattr, _thread, "user", None)
        yield


@contextmanager
def confined_to(root: int) -> Iterator[None]:
    """While acting as a confined user, as `rooted_at`."""
    user = getattr(_thread, "user", None)
    with rooted_at(root) if user and user.confined else nullcontext():
        yield


@contextmanager
def rooted_at(root: int) -> Iterator[None]:
    """Makes the open folder `root` this thread's root directory.

    A link with an absolute target would otherwise lead out of it, to the agent's own files.
    """
    syscalls.unshare_thread_folders()
    with ExitStack() as stack:
        stack.callback(os.close, own_root := os.open("/", os.O_PATH))
        stack.callback(_change_root, own_root)
        _change_root(root)
        yield


def _change_root(folder: int) -> None:
    held = syscalls.set_thread_capabilities(_SYS_CHROOT | _DAC_READ_SEARCH)
    try:
        os.fchdir(folder)
        os.chroot(".")
    finally:
        syscalls.set_thread_capabilities(held)
