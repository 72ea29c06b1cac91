"""What a frozen job holds, CRIU would lose, and nothing can put back."""

import contextlib
import fcntl
import select
import socket
import termios

from reprise_agent.linux import injection, network
from reprise_agent.supplement.proc_files import is_of_a_thread
from reprise_core.linux import processes, syscalls
from reprise_proto.errors import Again, RepriseError
from reprise_proto.v1.criu_pb2 import File

_SHARED = {syscalls.KCMP_FOLDERS: "current folder", syscalls.KCMP_DESCRIPTORS: "descriptors"}
_LATER = "It can be saved once it has read them."


def refuse_losses(pids: list[int], files: list[File]) -> None:
    """Raises Again for what may pass."""
    for pid in pids:
        with contextlib.suppress(OSError):  # A zombie, or a kernel without kcmp or pidfd_getfd.
            _refuse_lone_threads(pid)
            _refuse_unread_events(pid)
    held = network.held_sockets(pids)
    for inet in (file.inet for file in files if file.inet.protocol == socket.IPPROTO_TCP):
        if inet.target_port and inet.inode in held:
            with contextlib.suppress(OSError):
                _refuse_urgent_data(*held[inet.inode])
    for file in files if not injection.POSSIBLE else ():
        if is_of_a_thread(file.regular.name):
            raise RepriseError(
                f"the job has {file.regular.name.decode()} open, which is a thread's.",
                "Only on x86-64 can that be restored. Run it without the monitor that reads it.",
            )


def _refuse_lone_threads(pid: int) -> None:
    for thread in set(processes.threads(pid)) - {pid}:
        for kind, what in _SHARED.items():
            if not syscalls.share(pid, thread, kind):
                raise Again(
                    f"a thread of {processes.describe(pid)} has called `unshare` to have its own "
                    f"{what}, and a restore would give it the process's.",
                    "It can be saved once that thread has ended.",
                )


def _refuse_unread_events(pid: int) -> None:
    for fd, name in processes.descriptors(pid).items():
        if name == "anon_inode:inotify":
            with open(syscalls.copy_descriptor(pid, fd)) as events:
                if any(fcntl.ioctl(events, termios.FIONREAD, bytes(4))):
                    raise Again(f"{processes.describe(pid)} has unread inotify events.", _LATER)


def _refuse_urgent_data(pid: int, fd: int) -> None:
    with network.borrowed(pid, fd) as end:
        (events := select.poll()).register(end, select.POLLPRI)
        if any(happened & select.POLLPRI for _, happened in events.poll(0)):
            raise Again(f"{processes.describe(pid)} has unread out-of-band TCP bytes.", _LATER)
