"""Running Apptainer beside a job, as its user and with no right that the job lacks."""

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from dataclasses import dataclass
from typing import IO

from reprise_agent.job import Job
from reprise_agent.linux.entry import ALL_NAMESPACES, Entry, check_owned
from reprise_core.linux import syscalls
from reprise_core.linux.native import NATIVE
from reprise_core.linux.processes import Process
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.apptainer_pb2 import JobContainer

_START_SECONDS = 3600
"""It may have to pull the image, or to unpack it."""
_LONGEST = 2 << 20
_CREDENTIALS = struct.Struct("3i")
_SET = (b"APPTAINER_", b"SINGULARITY_")


class Failed(RepriseError):
    """Apptainer has, for a reason of its own."""


@dataclass(frozen=True)
class Holder:
    process: Process
    folder: bytes
    variables: list[bytes]
    said: bytes


def start(job: Job, beside: Process, container: JobContainer, lifeline: int) -> Holder:
    """In the namespaces of `beside`. It ends when the pipe `lifeline` has no writer."""
    link, its_link = socket.socketpair()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
    with link, open(syscalls.memory_file("apptainer"), "w+b", buffering=0) as log:
        with its_link:
            apptainer = _spawn(job, beside, container, [its_link.fileno(), lifeline], log)
        threading.Thread(target=apptainer.wait, daemon=True).start()
        try:
            pid, told = _hear(link, apptainer, job.shim)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(apptainer.pid, signal.SIGKILL)
            raise
        said = os.pread(log.fileno(), _LONGEST, 0)
    if not (process := Process.find(pid)):
        raise Failed(f"Apptainer failed: {said.decode(errors='replace').strip()[-2000:]}")
    check_owned(process, job.user)
    folder, *variables = told.split(b"\0")[:-2]
    return Holder(process, folder, variables, said)


def _spawn(
    job: Job, beside: Process, container: JobContainer, fds: list[int], log: IO[bytes]
) -> "subprocess.Popen[bytes]":
    variables = dict(entry.partition(b"=")[::2] for entry in container.order.variables)
    for prefix in _SET:  # Its setuid way would be denied, as it is in the job.
        variables |= {prefix + b"USERNS": b"1", prefix + b"TMPDIR": container.unpacked}
    words = list(container.order.command)
    if container.restored:  # Its processes have their variables, and such a file may be gone.
        words = [word for word in words if not word.startswith(b"--env-file=")]
        for prefix in _SET:
            variables.pop(prefix + b"ENV_FILE", None)
    with NATIVE.open("rb") as program, Entry(job.user) as entry:
        entry.join_cgroups(job.shim)
        entry.copy_limits(job.shim)
        entry.join_namespaces(beside, ALL_NAMESPACES)
        entry.deny_new_rights()
        entry.change_folder(container.order.folder)
        command = [f"/proc/self/fd/{program.fileno()}", "reprise-hold", *map(str, fds)]
        return entry.spawn(
            [*map(os.fsdecode, words), *command],
            {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()},
            [*fds, program.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _hear(
    link: socket.socket, apptainer: "subprocess.Popen[bytes]", shim: Process
) -> tuple[int, bytes]:
    """The holder's pid, or 0, and what it tells."""
    pid, told, deadline = 0, b"", time.monotonic() + _START_SECONDS
    (events := select.poll()).register(link, select.POLLIN)
    while not told.endswith(b"\0\0"):
        if time.monotonic() > deadline or not shim.alive():
            raise RepriseError("Apptainer has not started in time.", cause=Cause.DEADLINE_EXCEEDED)
        if events.poll(200):
            more, extras, _, _ = link.recvmsg(1 << 16, socket.CMSG_SPACE(_CREDENTIALS.size))
            if not more or len(told) > _LONGEST:
                return 0, b""
            pid, told = _CREDENTIALS.unpack(extras[0][2])[0], told + more
        elif apptainer.returncode is not None:
            return 0, b""
    return pid, told
