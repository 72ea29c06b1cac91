"""An installed CRIU, and how to start it."""

from dataclasses import dataclass
from pathlib import Path

from reprise_proto.v1.worker_pb2 import WorkerRequest

SEARCH_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

CAPABILITIES = (
    8,  # SETPCAP: without it a restore hangs when it drops the others
    12,  # NET_ADMIN: TCP repair
    13,  # NET_RAW
    19,  # SYS_PTRACE
    21,  # SYS_ADMIN: suspending seccomp, and CHECKPOINT_RESTORE's work before Linux 5.9
    40,  # CHECKPOINT_RESTORE
)
"""What CRIU holds when it runs as an ordinary user. None of them opens a file."""
SYS_CHROOT = 18
"""And this one, to enter a container."""


@dataclass(frozen=True)
class Criu:
    command: tuple[str, ...]
    """What precedes CRIU's arguments. Absolute paths only, and never a shell script: it runs
    with capabilities."""

    home: Path
    """The private prefix, or the system's binary."""

    version: tuple[int, ...]


def criu_of(request: WorkerRequest) -> Criu:
    command = tuple(request.criu_command)
    return Criu(command, Path(command[-1]), tuple(request.criu_version))
