"""`criu dump`, with the job held frozen for as long as the caller needs."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from reprise_agent.criu import stream, system_v
from reprise_agent.criu.answers import Answers
from reprise_agent.criu.images import FILES, REMAPS
from reprise_agent.criu.invocation import CriuFailed, Invocation, Preload, Toolkit, invoked
from reprise_agent.criu.watch import LOOK_SECONDS, Watch
from reprise_agent.linux import cgroups
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import ALL_NAMESPACES, Entry, privileged
from reprise_agent.store.background import Background
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import Cause, RepriseError

_EDITABLE = (FILES, REMAPS, "tcp-stream-")
_FREEZE_SECONDS = 30
_THAW_SECONDS = 60
_HASTY_THAW_SECONDS = 5


class CriuKilled(CriuFailed):
    """It had no chance to take its code, registers and signal masks out of the job."""


@dataclass(frozen=True)
class Dump:
    images: dict[str, bytes]
    """The files that describe descriptors, to be edited. All others went to the sink."""
    link_remaps: dict[int, int]
    """Descriptors of files that have lost the name they were opened by. See preloads/."""
    system_v: list[system_v.Object]
    """Those that are in the image."""


class Sink(Protocol):
    def add_stream(self, name: str, fd: int) -> None: ...
    def drain(self) -> None: ...
    def abandon(self) -> None:
        """Close every pipe."""

    def progress(self) -> int: ...


@contextmanager
def dumped(
    toolkit: Toolkit,
    init: Process,
    user: User,
    arguments: Sequence[str],
    sink: Sink,
    once_frozen: Callable[[], None],
    *,
    with_pages: bool = True,
) -> Iterator[Dump]:
    """Inside, the job is frozen and the image is whole. Afterwards the job runs again.

    `once_frozen` is called before any byte is read, and may refuse. CRIU is never told to end the
    job: it cleans up after itself only when it lets one go. To stop the job, kill it inside.
    """
    checked = False
    editable: dict[str, Background[bytes]] = {}

    def on_request(connection: socket.socket, name: str) -> None:
        nonlocal checked
        if not checked:
            once_frozen()
            checked = True
        pipe = stream.receive_pipe(connection, name)
        if name.startswith(_EDITABLE):
            editable[name] = Background(partial(_read_all, pipe))
        else:
            sink.add_stream(name, pipe)

    with Entry(user) as entry:
        entry.join_namespaces(init, ALL_NAMESPACES)
        own = [f"--tree={processes.inner_pid(init.pid)}", f"--timeout={_FREEZE_SECONDS}"]
        own += ["--leave-running", *arguments]
        libraries = ["dump", *["mappings"] * (not privileged()), *["trial"] * (not with_pages)]
        invocation = invoked(toolkit, entry, "dump", own, preload=Preload(libraries, {}))
        with invocation as (criu, listener), Answers(init, user) as answers:
            criu.answer = answers.answer
            held, watch = False, Watch(init)
            try:
                criu.serve_until_held(listener, on_request, partial(_progress, criu, watch, sink))
                held = True
                sink.drain()  # The pipes refer to the job's live pages.
                images = {name: reading.result() for name, reading in editable.items()}
                yield Dump(images, criu.link_remaps, answers.system_v)
            except BaseException:
                sink.abandon()
                raise
            finally:
                listener.close()
                patience = _HASTY_THAW_SECONDS if watch.killed else _THAW_SECONDS
                if not (_let_go(criu, patience, init) or held or watch.killed):
                    raise CriuKilled("CRIU hung or was killed in mid-dump.", criu.log)


def _progress(criu: Invocation, watch: Watch, sink: Sink) -> int:
    """A CRIU that is at work in another process than the killed one leaves once its pipes are
    closed. One that stays is in the dead one, so killing it harms no other.
    """
    if os.waitid(os.P_PID, criu.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        os.killpg(criu.process.pid, signal.SIGKILL)  # A child that it left would keep its log open.
    watch.look()
    for pid in watch.killed:
        killed = f"{processes.describe(pid)} was killed while it was being saved."
        raise RepriseError(killed, cause=Cause.ABORTED)
    return sink.progress() + watch.looks_suspended


def _read_all(pipe: int) -> bytes:
    with open(pipe, "rb") as file:
        return file.read()


def _let_go(criu: Invocation, seconds: float, init: Process) -> bool:
    """Whether CRIU ended by itself. Killing it is the last resort."""
    criu.hang_up(seconds)
    while cgroups.is_frozen(init.pid) and criu.process.poll() is None:
        while cgroups.is_frozen(init.pid):  # CRIU needs the job to run, to take its code out.
            time.sleep(LOOK_SECONDS)
        criu.hang_up(seconds)
    try:
        criu.process.wait(1)
    except subprocess.TimeoutExpired:
        criu.process.kill()
    status = criu.process.wait()  # 255 is its own, for a hook that failed.
    return status >= 0 and status - 128 not in signal.valid_signals()
