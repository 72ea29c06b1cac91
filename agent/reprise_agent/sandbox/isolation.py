"""Where a drill's copy of a job lives: with files, a network and streams that lead nowhere.

The restore itself is the real one, with the caller for its shim: the copy has that one's cgroups,
limits and restrictions. All of it ends with the worker.
"""

import contextlib
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from reprise_agent.criu.invocation import Toolkit
from reprise_agent.criu.shadowing_mounts import refuse_shadowing_mounts
from reprise_agent.group import overlay
from reprise_agent.group.network import JobNetwork
from reprise_agent.job import Job
from reprise_agent.linux import namespaces
from reprise_agent.linux.credentials import User, acting_as
from reprise_agent.linux.entry import SHARED_NAMESPACES, Entry
from reprise_agent.linux.shadow import Shadow, new_shadow
from reprise_agent.store.background import Background
from reprise_core.linux import syscalls
from reprise_core.linux.native import CONTROL_FD, STATUS_FD
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import Channel

_MOUNT_SECONDS = 120
_LONGEST_OUTPUT = 64 << 10
_WAIT_STATUS = struct.Struct("i")


class Unfit(RepriseError):
    """The trouble is this node's, and says nothing of the checkpoint."""


@dataclass(frozen=True)
class Isolation:
    visitor: Process
    network: JobNetwork
    shadow: Shadow


@contextlib.contextmanager
def isolated(
    job: Job, toolkit: Toolkit, stage: Path, size: int, part: int | None
) -> Iterator[Isolation]:
    """`size` bounds what is written, and `part` is of a job of several."""
    with contextlib.ExitStack() as stack:

        def kept(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        shadow = _shadow(kept(_trusted_mounts(job, toolkit)), job.user, stage, size)
        network = kept(namespaces.new_network())
        namespaces.inside(network, lambda: syscalls.set_link_up("lo"))
        if part is not None:
            overlay.wire_alone(network, part)
        apart = [network, kept(namespaces.new_ipc()), kept(shadow.namespace)]
        with _visitor(apart) as visitor:
            yield Isolation(visitor, JobNetwork(network, apart, part is not None), shadow)


def _trusted_mounts(job: Job, toolkit: Toolkit) -> int:
    """The caller's, if CRIU may be loaded from them."""
    with Entry(job.user) as entry:
        try:
            entry.join_namespaces(job.shim, SHARED_NAMESPACES)
            refuse_shadowing_mounts(entry, toolkit.criu, toolkit.folder)
        except RepriseError:
            raise Unfit("the drill was started in a container.", "Start it outside.") from None
        return namespaces.opened("self", "mnt") if entry.mounts is None else os.dup(entry.mounts)


def _shadow(like: int, user: User, stage: Path, size: int) -> Shadow:
    making = Background(lambda: new_shadow(like, user, stage, size))
    if not making.wait(_MOUNT_SECONDS):
        raise Unfit(f"a file system of this node has not answered in {_MOUNT_SECONDS} s.")
    try:
        shadow = making.result()
    except OSError as error:
        raise Unfit(f"this node cannot isolate a job's files: {error.strerror}.") from None
    if shadow.hider(Path("/usr/bin")):
        os.close(shadow.namespace)
        raise Unfit("this node cannot isolate a job's files, which takes overlayfs.")
    return shadow


@contextlib.contextmanager
def _visitor(joined: Sequence[int]) -> Iterator[Process]:
    """A thread that idles in those namespaces, so that /proc shows them."""

    def visit() -> int:
        for namespace in joined:
            syscalls.join_namespace(namespace)
        return threading.get_native_id()

    with ThreadPoolExecutor(1) as thread:
        found = Process.find(thread.submit(visit).result())
        assert found
        yield found


class Streams:
    """Init's five descriptors. Its input stays silent, and its output is kept."""

    def __init__(self, saved: Sequence[Channel], user: User) -> None:
        self.for_job: dict[str, int] = {}
        self.output = b""
        self._outputs: list[int] = []
        self._opened: list[int] = []
        with acting_as(user):  # CRIU opens them again, as the user.
            for key in dict.fromkeys(channel.key for channel in saved if channel.key):
                numbers = [number for number, channel in enumerate(saved) if channel.key == key]
                theirs = self._make(numbers[0], saved[numbers[0]].kind)
                self.for_job.update(dict.fromkeys(map(str, numbers), theirs))

    def await_end(self, seconds: float, init: Process, check: Callable[[], None]) -> int | None:
        """The job's status as a shell reports it, or None if it still runs."""
        deadline, status = time.monotonic() + seconds, None
        while status is None and time.monotonic() < deadline:
            check()
            alive = init.alive()
            ready = select.select([self._status, *self._outputs], [], [], 0.1)[0]
            for fd in set(ready) - {self._status}:
                self.output += os.read(fd, 1 << 20)[: _LONGEST_OUTPUT - len(self.output)]
            if self._status in ready:
                told = os.read(self._status, _WAIT_STATUS.size).ljust(_WAIT_STATUS.size, b"\0")
                (word,) = _WAIT_STATUS.unpack(told)
                status = 128 + os.WTERMSIG(word) if os.WIFSIGNALED(word) else os.WEXITSTATUS(word)
            elif not alive:
                status = 128 + 9
        return status

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.pop())

    def _make(self, number: int, kind: Channel.Kind.ValueType) -> int:
        terminal = kind == Channel.KIND_TERMINAL
        reading, writing = os.openpty() if terminal else os.pipe()
        self._opened += [reading, writing]
        if number in (0, CONTROL_FD) and not terminal:
            if not number:
                self.for_job["input"] = writing
            return reading
        if number == STATUS_FD:
            self._status = reading
        else:
            self._outputs.append(reading)
        return writing
