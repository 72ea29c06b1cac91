"""Appending to the job's output so that its undo log knows which lines are the job's."""

import ctypes
import fcntl
import os
import stat
from collections.abc import Callable

from reprise_core.linux.native import TABLE_FD, UNDO_LIBRARY

Write = Callable[[int, bytes], int]


def is_appended_to(fd: int) -> bool:
    return stat.S_ISREG(os.fstat(fd).st_mode) and bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND)


def recorded_write(init: int) -> Write | None:
    """Like os.write. None if the job keeps no log."""
    if not UNDO_LIBRARY.exists():
        return None
    library = ctypes.CDLL(str(UNDO_LIBRARY))
    library.reprise_attach.restype = ctypes.c_bool
    library.reprise_write.restype = ctypes.c_long

    def write(fd: int, data: bytes) -> int:
        count: int = library.reprise_write(fd, data, ctypes.c_long(len(data)))
        if count < 0:
            raise OSError(-count, os.strerror(-count))
        return count

    return write if library.reprise_attach(b"/proc/%d/fd/%d" % (init, TABLE_FD)) else None
