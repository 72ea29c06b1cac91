"""`criu dump`, with the job held frozen for as long as the caller needs."""

import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from reprise_agent.criu import stream
from reprise_agent.criu.images import FILES, REMAPS
from reprise_agent.criu.invocation import Invocation, Toolkit, invoked
from reprise_agent.linux import processes
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import ALL_NAMESPACES, Entry
from reprise_agent.linux.processes import Process
from reprise_agent.store.background import Background

_EDITABLE = (FILES, REMAPS, "tcp-stream-")
_FREEZE_SECONDS = 30
_THAW_SECONDS = 60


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
) -> Iterator[dict[str, bytes]]:
    """Inside, the job is frozen and the image is whole. Afterwards the job runs again.

    The files that describe descriptors are yielded, to be edited; all others went to `sink`.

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
        with invoked(toolkit, entry, "dump", [*own, "--leave-running", *arguments]) as started:
            criu, listener = started
            try:
                criu.serve_until_held(listener, on_request, sink.progress)
                sink.drain()  # The pipes refer to the job's live pages.
                yield {name: reading.result() for name, reading in editable.items()}
            except BaseException:
                sink.abandon()
                raise
            finally:
                listener.close()
                _let_go(criu)


def _read_all(pipe: int) -> bytes:
    with open(pipe, "rb") as file:
        return file.read()


def _let_go(criu: Invocation) -> None:
    """Killing CRIU is the last resort: the job may still have CRIU's code and registers in it."""
    criu.hang_up(_THAW_SECONDS)
    try:
        criu.process.wait(1)
    except subprocess.TimeoutExpired:
        criu.process.kill()
        criu.process.wait()
