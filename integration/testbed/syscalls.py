"""The namespace calls that `os` lacks before Python 3.12."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_CLONE_NEWPID = 0x20000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, call: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")


def unshare_pids() -> None:
    """Make the next child the init of a new PID namespace."""
    _check(_libc.unshare(_CLONE_NEWPID), "unshare")


def children_beside(pid: int) -> AbstractContextManager[None]:
    """Meanwhile, this thread's children are born into the PID namespace of `pid`."""
    return _visiting(pid, "pid")


def sockets_beside(pid: int) -> AbstractContextManager[None]:
    """Meanwhile, this thread's new sockets belong to the network of `pid`."""
    return _visiting(pid, "net")


@contextmanager
def _visiting(pid: int, kind: str) -> Iterator[None]:
    with open(f"/proc/thread-self/ns/{kind}") as ours, open(f"/proc/{pid}/ns/{kind}") as theirs:
        _check(_libc.setns(theirs.fileno(), 0), "setns")
        try:
            yield
        finally:
            _check(_libc.setns(ours.fileno(), 0), "setns")
