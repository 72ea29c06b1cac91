"""Init's own program travels in the image, so that no upgrade of Reprise strands a checkpoint.

CRIU cannot restore a process that runs from a memfd, so the copy goes on a tmpfs that is mounted
nowhere. Without root CRIU finds mapped files by path only; the shim then starts init from a file
that is never replaced.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from reprise_agent.image.reader import Reader
from reprise_agent.image.writer import Writer
from reprise_agent.linux import syscalls
from reprise_agent.linux.credentials import User, acting_as
from reprise_agent.linux.entry import privileged
from reprise_agent.linux.processes import Process
from reprise_proto.v1.process_pb2 import ProcessState

_STREAM = "reprise-init"


def carry(init: Process, user: User, writer: Writer, state: ProcessState) -> list[str]:
    """Returns the arguments that make CRIU leave the file to us."""
    if not privileged():
        return []
    with contextlib.ExitStack() as stack:
        handle = _opened(stack, f"/proc/{init.pid}/exe", os.O_PATH)
        with acting_as(user):
            fd = _opened(stack, f"/proc/self/fd/{handle}", os.O_RDONLY)
        status = os.fstat(fd)
        mount = re.findall(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())[0]
        state.init_program = f"file[{int(mount):x}:{status.st_ino:x}]"
        writer.add_file(_STREAM, fd, status.st_size)
    return [f"--external={state.init_program}"]


@contextlib.contextmanager
def provided(reader: Reader, state: ProcessState) -> Iterator[dict[str, int]]:
    """The descriptor for CRIU to inherit, by its key."""
    if not state.init_program:
        yield {}
        return
    with contextlib.ExitStack() as stack:
        folder = syscalls.unattached_tmpfs()
        stack.callback(os.close, folder)
        path = Path(f"/proc/self/fd/{folder}/{_STREAM}")
        path.write_bytes(reader.read_bytes(_STREAM))
        path.chmod(0o755)
        yield {state.init_program: _opened(stack, str(path), os.O_RDONLY)}


def _opened(stack: contextlib.ExitStack, path: str, flags: int) -> int:
    fd = os.open(path, flags)
    stack.callback(os.close, fd)
    return fd
