"""Using files with a user's rights, from a process that is root.

Only the calling thread changes, and only its file ids. The process stays root's, so the user can
neither trace it nor signal it, and the keys in its memory stay out of reach.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from reprise_agent.linux import syscalls


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: tuple[int, ...]

    @classmethod
    def current(cls) -> "User":
        return cls(os.geteuid(), os.getegid(), tuple(sorted(os.getgroups())))


_SYS_RESOURCE = 24
"""Outlasts a change of file ids, and lets root exceed the user's quota."""

_thread = threading.local()


@contextmanager
def acting_as(user: User) -> Iterator[None]:
    """A thread started inside would keep the user's rights for good: start none."""
    own = User.current()
    if own.uid != 0 or user.uid == 0 or getattr(_thread, "user", None) == user:
        yield
        return
    exempt = syscalls.set_thread_capability(_SYS_RESOURCE, False)
    try:
        syscalls.set_thread_groups(user.groups)
        syscalls.set_thread_file_ids(user.uid, user.gid)
        _thread.user = user
        yield
    finally:
        _thread.user = None
        syscalls.set_thread_file_ids(own.uid, own.gid)
        syscalls.set_thread_groups(own.groups)
        syscalls.set_thread_capability(_SYS_RESOURCE, exempt)
