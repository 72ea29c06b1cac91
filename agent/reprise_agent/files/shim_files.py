"""Files that the shim has open, opened anew with its user's rights."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from reprise_agent.linux.credentials import User, acting_as
from reprise_core.linux.processes import Process


@contextlib.contextmanager
def reopened(
    shim: Process, user: User, fd: int, mode: str, *, named: bool = True
) -> Iterator[BinaryIO | None]:
    """None unless it is a regular file that the user may open."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO | None = None
        with contextlib.suppress(OSError):
            handle = os.open(f"/proc/{shim.pid}/fd/{fd}", os.O_PATH)
            stack.callback(os.close, handle)
            status = os.fstat(handle)
            if stat.S_ISREG(status.st_mode) and (status.st_nlink or not named):
                with acting_as(user):
                    file = stack.enter_context(open(f"/proc/self/fd/{handle}", mode, buffering=0))  # type: ignore[assignment]
        yield file


def write_at(file: BinaryIO, offset: int, data: bytes | memoryview) -> int:
    """Returns where it ends."""
    view = memoryview(data)
    while view:
        count = os.pwrite(file.fileno(), view, offset)
        view, offset = view[count:], offset + count
    return offset
