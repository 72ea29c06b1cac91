"""Reads and writes that skip the page cache, which would triple the time of a checkpoint."""

import errno
import fcntl
import os

from reprise_agent.store.protocol import ALIGNMENT, address_of


def transfer(file: int, offset: int, view: memoryview, *, write: bool) -> int:
    """Move all of `view`, or read to the end of the file. O_DIRECT is used wherever it works."""
    move = os.pwritev if write else os.preadv
    done, direct = 0, _is_aligned(offset, view)
    while done < len(view):
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
            count = move(file, [view[done:]], offset + done)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
            direct = False
            continue
        if count == 0:
            if write:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            break
        done += count
        direct = direct and count % ALIGNMENT == 0
    return done


def _is_aligned(offset: int, view: memoryview) -> bool:
    if view.readonly or not view or offset % ALIGNMENT or len(view) % ALIGNMENT:
        return False
    return address_of(view) % ALIGNMENT == 0
