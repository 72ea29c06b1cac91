"""One run of CRIU: its log, its requests for image files, and its hook."""

import os
import re
import secrets
import select
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from reprise_agent.criu import plugins, stream
from reprise_agent.criu.features import kernel_features
from reprise_agent.criu.program import SEARCH_PATH, Criu
from reprise_agent.criu.workdir import Contents, Workdir
from reprise_agent.linux.entry import Entry, privileged
from reprise_proto.errors import Cause, RepriseError

STALL_SECONDS = 120.0
"""How long CRIU may go without asking for, or moving, a byte."""

_LAST_WORDS_SECONDS = 5
_LONGEST_LOG = 4 << 20
_LONGEST_READ = 1 << 18
"""More than the log's socket holds, so that no message is read in halves."""
_SOCKETS = {"dump": "streamer-capture.sock", "restore": "streamer-serve.sock"}
_LINK_REMAP = re.compile(rb"link_remap\.(\d+)\n\Z")
_QUESTION = re.compile(rb"reprise-asks ([ -~]{1,96})\n\Z")
_PRELOADS = Path(__file__).with_name("preloads")


@dataclass(frozen=True)
class Toolkit:
    criu: Criu
    folder: Path
    """Private to the agent, and kept between operations."""
    workdir: Callable[[Entry, Contents], AbstractContextManager[Workdir]]


class Preload(NamedTuple):
    names: Sequence[str]
    environment: dict[str, str]


class CriuFailed(RepriseError):
    """CRIU gave up, or had to be given up on. `log` says why."""

    def __init__(self, what: str, log: str, cause: Cause = Cause.FAILED_PRECONDITION) -> None:
        super().__init__(what, cause=cause)
        self.log = log


class Invocation:
    def __init__(self, process: "subprocess.Popen[bytes]", log: socket.socket, word: str) -> None:
        self.process = process
        self.link_remaps: dict[int, int] = {}
        """The files that preloads/dump.c has handed over, by CRIU's id for each link."""
        self.answer: Callable[[str], int | None] = lambda question: None
        """For preloads/worker.h. The descriptor stays the answerer's."""
        self._log_socket = log
        self._hold_line = f"{word}\n".encode()
        self._log = b""
        self._connection: socket.socket | None = None

    @property
    def log(self) -> str:
        return self._log.replace(self._hold_line, b"").decode(errors="backslashreplace")

    def serve_until_held(
        self,
        listener: socket.socket,
        on_request: Callable[[socket.socket, str], None],
        progress: Callable[[], int],
    ) -> None:
        """`progress` counts the bytes moved so far, and raises if moving them has failed."""
        events = select.poll()
        events.register(listener, select.POLLIN)
        events.register(self._log_socket, select.POLLIN)
        polls = self._polls(events, progress)
        while self._hold_line not in self._log:
            ready = next(polls)
            if self._log_socket.fileno() in ready and not self._read_log():
                raise CriuFailed("CRIU failed.", self.log)
            if listener.fileno() in ready:
                self._accept(listener)
                events.unregister(listener)
                events.register(self._requests, select.POLLIN)
            elif ready - {self._log_socket.fileno()} and not self._serve_one(on_request):
                events.unregister(self._requests)
        # The hook can overtake requests that are still queued, and even the connection itself.
        if self._connection is None:
            self._accept(listener)
        self._requests.shutdown(socket.SHUT_RD)
        while self._serve_one(on_request):
            pass

    def release(self) -> None:
        """Let the hook succeed."""
        with suppress(ConnectionError):  # CRIU has died, which its status tells.
            self._log_socket.send(b"\n")

    def wait_for(self, link: socket.socket, progress: Callable[[], int]) -> None:
        """Until there is something to read on it. `progress` is as for `serve_until_held`."""
        events = select.poll()
        events.register(link, select.POLLIN)
        events.register(self._log_socket, select.POLLIN)
        polls = self._polls(events, progress)
        while link.fileno() not in (ready := next(polls)):
            if ready and not self._read_log():
                events.unregister(self._log_socket)

    def hang_up(self, timeout: float) -> None:
        """Make any further request, or hold, fail. Then read the log to its end, for a while."""
        self.answer = lambda question: None
        if self._connection:
            self._connection.close()
        self._log_socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + timeout
        events = select.poll()
        events.register(self._log_socket, select.POLLIN)
        while events.poll(1000 * max(0, deadline - time.monotonic())) and self._read_log():
            pass

    @property
    def _requests(self) -> socket.socket:
        assert self._connection
        return self._connection

    def _polls(self, events: "select.poll", progress: Callable[[], int]) -> Iterator[set[int]]:
        """The descriptors that are ready, if any, ten times a second."""
        moved, moved_at = 0, time.monotonic()
        while True:
            ready = {fd for fd, _ in events.poll(100)}
            if (now_moved := progress()) != moved or ready:
                moved, moved_at = now_moved, time.monotonic()
            elif time.monotonic() - moved_at > STALL_SECONDS:
                hung = f"CRIU hung for {STALL_SECONDS:g} s."
                raise CriuFailed(hung, self.log, Cause.DEADLINE_EXCEEDED)
            yield ready

    def _accept(self, listener: socket.socket) -> None:
        self._connection = listener.accept()[0]
        # Not settimeout, under which MSG_WAITALL stops waiting.
        limit = int(STALL_SECONDS).to_bytes(16, "little")
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    def _serve_one(self, on_request: Callable[[socket.socket, str], None]) -> bool:
        try:
            name = stream.next_name(self._requests)
            if name is not None:
                on_request(self._requests, name)
        except ConnectionError:
            self.hang_up(_LAST_WORDS_SECONDS)
            raise CriuFailed("CRIU failed.", self.log) from None
        return name is not None

    def _read_log(self) -> bool:
        try:
            text, fds, _, _ = socket.recv_fds(self._log_socket, _LONGEST_READ, 1)
        except ConnectionResetError:
            return False
        if fds and (named := _LINK_REMAP.search(text)):  # Its message ends a read.
            self.link_remaps[int(named[1])] = fds[0]
        elif fds and (asked := _QUESTION.search(text)):
            with socket.socket(fileno=fds[0]) as asker, suppress(ConnectionError):
                if (answer := self.answer(asked[1].decode())) is not None:
                    socket.send_fds(asker, [b"\0"], [answer])
        self._log = (self._log + text)[-_LONGEST_LOG:]
        return bool(text)


@contextmanager
def invoked(
    toolkit: Toolkit,
    entry: Entry,
    verb: str,
    arguments: Sequence[str],
    fds: Sequence[int] = (),
    preload: Preload | None = None,
) -> Iterator[tuple[Invocation, socket.socket]]:
    """Starts CRIU, and gives the socket on which it will ask for image files."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        features = kernel_features(toolkit.criu, toolkit.folder)
        if not features and privileged():  # It would probe with capabilities, and the job's shell.
            raise RepriseError(
                "CRIU cannot learn what this node's kernel can do.",
                "Have root run `reprise doctor` where the node's agent runs.",
            )
        contents = Contents(features, plugins.LOAD in arguments, listener, _SOCKETS[verb])
        workdir = stack.enter_context(toolkit.workdir(entry, contents))
        listener.listen(1)
        listener.settimeout(STALL_SECONDS)

        log, criu_log = socket.socketpair()
        stack.enter_context(log)
        criu_log.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LONGEST_READ // 4)
        word = secrets.token_hex(16)
        command = [
            *(*toolkit.criu.command, verb, "--stream", f"--images-dir={workdir.folder}"),
            # As root too: it keeps CRIU away from cgroups and clocks, which the keeper sets.
            *("--unprivileged", "--manage-cgroups=ignore", "--no-default-config"),
            *(word for word in arguments if word != plugins.LOAD),
            *(f"--libdir={workdir.plugins}", f"--action-script={workdir.hook}"),
        ]
        environment = {"PATH": SEARCH_PATH, "XDG_RUNTIME_DIR": workdir.folder}
        environment |= workdir.environment | {"REPRISE_HOLD": word}
        if preload:  # By descriptor, since the job's mounts decide what a path means.
            paths = (_PRELOADS / f"{name}.so" for name in preload.names)
            libraries = [stack.enter_context(path.open("rb")).fileno() for path in paths]
            environment["LD_PRELOAD"] = " ".join(f"/proc/self/fd/{fd}" for fd in libraries)
            environment |= preload.environment
            fds = [*fds, *libraries]
        entry.keep_capabilities(workdir.capabilities)
        with criu_log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": criu_log, "stderr": criu_log}
            process = entry.spawn(command, environment, [workdir.handle, *fds], **streams)
        criu = Invocation(process, log, word)
        try:
            yield criu, listener
        finally:
            for fd in criu.link_remaps.values():
                os.close(fd)
