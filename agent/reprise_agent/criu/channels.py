"""Init's five descriptors, whose other ends stay behind and are replaced at a restore."""

import contextlib
import fcntl
import os
import select
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from reprise_agent.linux.credentials import User, acting_as
from reprise_core.linux import syscalls
from reprise_core.linux.native import CONTROL_FD, STATUS_FD
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import Channel, ProcessState

_TERMINAL_MAJORS = {4, 5, *range(136, 144)}


def describe(init: Process) -> list[Channel]:
    return [_channel(os.stat(f"/proc/{init.pid}/fd/{fd}")) for fd in range(STATUS_FD + 1)]


def dump_arguments(state: ProcessState) -> list[str]:
    terminals = {c.key for c in state.channels if c.kind == Channel.KIND_TERMINAL}
    return [f"--external={key}" for key in sorted(terminals)]


def replacements(state: ProcessState, descriptors: Mapping[str, int]) -> dict[str, int]:
    """The descriptors for CRIU to inherit, by their keys."""
    return {c.key: descriptors[str(fd)] for fd, c in enumerate(state.channels) if c.key}


def capture_input(init: Process, shim: Process, state: ProcessState) -> None:
    """CRIU saves what waits in the input pipe, but does not put it into the new one."""
    if state.channels[0].kind != Channel.KIND_PIPE:
        return
    with opened_pipe(init.pid, 0) as pipe:
        # Asked first: what is written before the end is then sure to be in the pipe.
        state.input_ended = _has_ended(pipe)
        state.unread_input = syscalls.peek(pipe)
    with contextlib.suppress(OSError):  # The shim may have been killed.
        if stat.S_ISREG(os.stat(f"/proc/{shim.pid}/fd/0").st_mode):
            state.input_offset = int(Path(f"/proc/{shim.pid}/fdinfo/0").read_text().split()[1])
            state.input_path = os.readlink(f"/proc/{shim.pid}/fd/0".encode())


def take_input(init: Process, state: ProcessState) -> None:
    """It is the checkpoint's now. Left in the pipe, the next run could be given it twice."""
    if state.unread_input:
        with contextlib.suppress(OSError), opened_pipe(init.pid, 0) as pipe:
            os.read(pipe, len(state.unread_input))


def refuse_repeated_input(state: ProcessState) -> None:
    """For a run whose pipe is fed from the start. Nobody knows how much of it the job has had."""
    if state.channels[0].kind == Channel.KIND_PIPE and not (state.input_ended or state.input_path):
        raise RepriseError(
            "its input is a pipe that had not ended, and the script now feeds it from the start.",
            "Use `< file`, or put the whole pipeline inside: reprise run -- bash -c 'A | B'. "
            "To go on with what it is fed now, add --continue.",
        )


def refill(state: ProcessState, descriptors: Mapping[str, int], user: User) -> None:
    """Empties the pipes of what a restore that failed left there, and puts the input back."""
    for fd, channel in enumerate(state.channels):
        if channel.kind == Channel.KIND_PIPE and fd != CONTROL_FD:
            with (
                acting_as(user),
                opened_pipe(os.getpid(), descriptors[str(fd)], to_read=False) as pipe,
            ):
                os.read(pipe, len(syscalls.peek(pipe)))
    if state.unread_input:
        pipe = descriptors["input"]
        if len(state.unread_input) > fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, len(state.unread_input))
        os.write(pipe, state.unread_input)


@contextlib.contextmanager
def opened_pipe(pid: int, fd: int, *, to_read: bool = True) -> Iterator[int]:
    """The user chooses what a descriptor is, so root opens only a pipe that it can read too."""
    link = f"/proc/{pid}/fd/{fd}"
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, handle := os.open(link, os.O_PATH))
        anonymous = os.readlink(f"/proc/self/fd/{handle}").startswith("pipe:")
        if not anonymous or (to_read and not os.lstat(link).st_mode & stat.S_IRUSR):
            raise RepriseError(f"the job's descriptor {fd} is not the pipe that it should be.")
        pipe = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, pipe)
        yield pipe


def _has_ended(pipe: int) -> bool:
    events = select.poll()
    events.register(pipe, select.POLLIN)
    return any(happened & select.POLLHUP for _, happened in events.poll(0))


def _channel(status: os.stat_result) -> Channel:
    if stat.S_ISFIFO(status.st_mode):
        return Channel(kind=Channel.KIND_PIPE, key=f"pipe:[{status.st_ino}]")
    if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) in _TERMINAL_MAJORS:
        return Channel(kind=Channel.KIND_TERMINAL, key=f"tty[{status.st_rdev:x}:{status.st_dev:x}]")
    return Channel(kind=Channel.KIND_FILE)
