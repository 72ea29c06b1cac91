"""`criu restore`, under a keeper, fed on demand."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from reprise_agent.criu import stream, system_v
from reprise_agent.criu.images import ImageSource
from reprise_agent.criu.invocation import (
    STALL_SECONDS,
    CriuFailed,
    Invocation,
    Preload,
    Toolkit,
    invoked,
)
from reprise_agent.criu.watch import Watch
from reprise_agent.linux import clocks
from reprise_agent.linux.entry import Entry
from reprise_agent.linux.pinning import KILLED
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import Again
from reprise_proto.v1.process_pb2 import ProcessState

_CREDENTIALS = struct.Struct("3i")
_END_SECONDS = 60


class Restored:
    def __init__(
        self, keeper: Process, state: ProcessState, criu: Invocation, link: socket.socket
    ) -> None:
        self.keeper, self.init = keeper, _find_init(keeper, state)
        self._criu, self._link, self._logged = criu, link, state.logged
        self._held = list(filter(None, map(Process.find, self.init.tree())))

    def resume(self) -> None:
        if self._logged and not self._start_recorder():
            raise CriuFailed("the job's recorder could not be started.", self._criu.log)
        self._criu.release()
        if not self._keeper_agrees():
            self._criu.hang_up(1)
            raise CriuFailed("CRIU failed.", self._criu.log)

    def _start_recorder(self) -> bool:
        try:
            self._link.send(b"\0")
            return self._keeper_agrees()
        except ConnectionError:  # The keeper ends when CRIU dies.
            return False

    def _keeper_agrees(self) -> bool:
        watch = Watch(self.keeper, self._killed_before_running)

        def progress() -> int:
            watch.look()
            if watch.killed:
                raise Again(KILLED)
            return watch.looks_suspended

        self._criu.wait_for(self._link, progress)
        return self._link.recv(1) == b"\0"

    def _killed_before_running(self) -> set[int]:
        """CRIU lets init go first. Until then, no process can end of its own accord."""
        dead = {process.pid for process in self._held if not process.alive()}
        return dead if processes.tracer(self.init.pid) else set()


@contextmanager
def restored(
    toolkit: Toolkit,
    entry: Entry,
    state: ProcessState,
    arguments: Sequence[str],
    fds: Sequence[int],
    source: ImageSource,
    report: Callable[[int], int],
    furnish: Callable[[Process], None],
    furnish_ipc: Callable[[Process], None],
) -> Iterator[Restored]:
    """Inside, the job is whole and held until it is resumed. It stays only if all goes well.

    `furnish` is given the keeper before CRIU gets a byte. `furnish_ipc` is given init, if CRIU
    makes it an IPC namespace, before anything is put there.
    """
    link, keepers_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
    link.settimeout(STALL_SECONDS)
    offsets = clocks.offsets_for({"monotonic": state.monotonic_ns, "boottime": state.boottime_ns})
    entry.start_keeper(keepers_link.fileno(), state.init_pid, state.spare_pid, offsets)
    arguments = ["--restore-detached", *arguments]
    feeders = _Feeders(source, report)
    libraries = ["detach", "opening", *["trap"] * state.trapped]
    preload = Preload(libraries, {"REPRISE_INIT": str(state.init_pid)})
    invocation = invoked(toolkit, entry, "restore", arguments, fds, preload)
    with link, keepers_link, invocation as (criu, listener):
        keepers_link.close()
        criu.process.wait(STALL_SECONDS)
        keeper = _meet_keeper(link, criu)
        watch = Watch(keeper)

        def progress() -> int:
            watch.look()
            return feeders.progress() + watch.looks_suspended

        def serve(connection: socket.socket, name: str) -> None:
            if name.startswith(system_v.LIMITS_IMAGE):
                furnish_ipc(_find_init(keeper, state))
            feeders.serve(connection, name)

        try:
            furnish(keeper)
            criu.serve_until_held(listener, serve, progress)
            feeders.progress()
            yield Restored(keeper, state, criu, link)
            link.send(b"\0")
        except BaseException:
            link.close()
            keeper.wait(_END_SECONDS)
            raise
        finally:
            feeders.close()
            criu.hang_up(0)


def _meet_keeper(link: socket.socket, criu: Invocation) -> Process:
    greeting, extras, _, _ = link.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
    keeper = Process.find(_CREDENTIALS.unpack(extras[0][2])[0]) if greeting else None
    if keeper is None:
        criu.hang_up(1)
        raise CriuFailed("CRIU could not be started.", criu.log)
    return keeper


def _find_init(keeper: Process, state: ProcessState) -> Process:
    for pid in keeper.tree():
        if processes.inner_pid(pid) == state.init_pid and (init := Process.find(pid)):
            return init
    raise Again(KILLED)


class _Feeders:
    """A thread for each file that CRIU has open."""

    def __init__(self, source: ImageSource, report: Callable[[int], int]) -> None:
        self._report = report
        self._source = source
        self._bytes = 0
        self._error: BaseException | None = None
        self._closed = threading.Event()

    def serve(self, connection: socket.socket, name: str) -> None:
        exists = self._source.has(name)
        stream.answer(connection, exists)
        if exists:
            pipe = stream.receive_pipe(connection, name)
            threading.Thread(target=self._feed, args=(name, pipe), daemon=True).start()

    def progress(self) -> int:
        if self._error:
            raise self._error
        return self._report(self._bytes)

    def close(self) -> None:
        self._closed.set()

    def _feed(self, name: str, pipe: int) -> None:
        try:
            with contextlib.suppress(BrokenPipeError):  # CRIU need not read a file to its end.
                for chunk in self._source.read(name):
                    stream.feed(pipe, name, chunk)
                    self._bytes += len(chunk)
        except BaseException as error:
            # CRIU would take a closed pipe for the end of the file, and go on with part of it.
            self._error = error
            self._closed.wait()
        finally:
            os.close(pipe)
