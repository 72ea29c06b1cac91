"""The files that the job's output goes to.

A scheduler that requeues a job, like a shell that runs `> log` again, empties the file before
Reprise can act. So a checkpoint holds what the file held, and a restore puts that back in front
of whatever has been written since.
"""

import contextlib
import fcntl
import os
import stat
import termios
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from reprise_agent.criu.channels import opened_pipe
from reprise_agent.files.changes import Changes
from reprise_agent.files.last_run import LastRun
from reprise_agent.files.view import shown, view_of
from reprise_agent.image.reader import Reader
from reprise_agent.image.writer import Writer
from reprise_agent.job import Job
from reprise_agent.linux.credentials import acting_as
from reprise_proto.units import format_size
from reprise_proto.v1.process_pb2 import Channel, OutputFile, ProcessState

LARGEST_KEPT = 256 << 20
_RELAY_SECONDS = 10


def capture(job: Job, writer: Writer, state: ProcessState) -> None:
    for fd in (1, 2):
        with _output(job, fd, "rb") as file:
            if file is None or any(_path(file) == output.path for output in state.outputs):
                continue
            if state.channels[fd].kind == Channel.KIND_PIPE:
                _await_relay(job, fd)
            output = state.outputs.add(path=_path(file), size=os.fstat(file.fileno()).st_size)
            if output.size <= LARGEST_KEPT:
                output.stream = f"reprise-output-{fd}"
                writer.add_file(output.stream, file.fileno(), output.size)


def put_back(
    job: Job, reader: Reader, before: LastRun, changes: Changes | None = None, logged: bool = False
) -> list[str]:
    """Returns what the user should know. Trouble here is no reason to lose the job."""
    saved = {output.path: output for output in reader.manifest.parts[0].process.outputs}
    notices = []
    for fd in (1, 2):
        with _output(job, fd, "r+b") as file:
            if file is None or (output := saved.pop(_path(file), None)) is None:
                continue
            try:
                if not _begins_with(file, output, reader):
                    if output.stream:
                        _prepend(job, file, reader.read_bytes(output.stream))
                    else:
                        notices.append(_too_large(output))
                elif changes and before.ran_on and not (logged and _appends(job, fd)):
                    _cut_repeats(job, output, before, changes)
            except OSError as error:
                notices.append(f"cannot put {shown(output.path)} in order: {error.strerror}.")
    return notices


def _appends(job: Job, fd: int) -> bool:
    """Then the shim has the undo log note each write, since others may append too."""
    flags = Path(f"/proc/{job.shim.pid}/fdinfo/{fd}").read_text().split()[3]
    return bool(int(flags, 8) & os.O_APPEND)


def _cut_repeats(job: Job, output: OutputFile, before: LastRun, changes: Changes) -> None:
    """The job is about to print again what it printed after the checkpoint."""
    found = next((f for f in job.run.request.process.outputs if f.path == output.path), None)
    if found and found.size > output.size and not output.shared:
        with view_of(job.shim.pid, job.user) as view:
            if not before.ended_before(view, output.path, found.mtime_ns):
                changes.cut(output.path, output.size, found.size)


@contextlib.contextmanager
def _output(job: Job, fd: int, mode: str) -> Iterator[BinaryIO | None]:
    """The shim's stream, opened anew. None unless it is a named file that the user may open."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO | None = None
        with contextlib.suppress(OSError):
            handle = os.open(f"/proc/{job.shim.pid}/fd/{fd}", os.O_PATH)
            stack.callback(os.close, handle)
            status = os.fstat(handle)
            if stat.S_ISREG(status.st_mode) and status.st_nlink:
                with acting_as(job.user):
                    file = stack.enter_context(open(f"/proc/self/fd/{handle}", mode, buffering=0))  # type: ignore[assignment]
        yield file


def _path(file: BinaryIO) -> bytes:
    return os.readlink(f"/proc/self/fd/{file.fileno()}".encode())


def _await_relay(job: Job, fd: int) -> None:
    """The shim takes bytes out of the pipe only once they are in the file."""
    deadline = time.monotonic() + _RELAY_SECONDS
    with opened_pipe(job.init.pid, fd, to_read=False) as pipe:
        while any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))) and time.monotonic() < deadline:
            time.sleep(0.002)


def _begins_with(file: BinaryIO, output: OutputFile, reader: Reader) -> bool:
    if os.fstat(file.fileno()).st_size < output.size:
        return False
    return not output.stream or all(file.read(len(c)) == c for c in reader.read(output.stream))


def _prepend(job: Job, file: BinaryIO, earlier: bytes) -> None:
    """In place, since others have it open. What it holds now is first copied to its new place."""
    with acting_as(job.user):
        file.seek(0)
        present = file.read()
        for offset, data in ((len(earlier), present), (0, earlier)):
            file.seek(offset)
            view = memoryview(data)
            while view:
                view = view[file.write(view) :]


def _too_large(output: OutputFile) -> str:
    return (
        f"{shown(output.path)} has lost its first {format_size(output.size)}: "
        f"it was emptied, and a checkpoint keeps at most {format_size(LARGEST_KEPT)} of output.\n"
        "Append to it instead: `>>` in a shell, --open-mode=append in Slurm."
    )
