"""Peer authentication: the kernel says who a local caller is, which gRPC cannot ask it.

A caller connects to the socket `door`, sends "hello" and the names of any descriptors that it
passes, and gets a token. The token is good, and the descriptors are kept, until it hangs up.
"""

import contextlib
import os
import secrets
import socket
import stat
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from reprise_agent.linux.credentials import User
from reprise_agent.runs.node import Caller
from reprise_core.linux import syscalls
from reprise_core.linux.processes import Process
from reprise_proto.errors import Cause, RepriseError

CALLS_PER_USER = 1024
_CREDENTIALS = struct.Struct("iII")
_MOST_DESCRIPTORS = 8
_GREETING_SECONDS = 30


class PeerAuth:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._callers: dict[str, Caller] = {}
        self._open: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._closed = False

    def open(self) -> None:
        """The name appears only when the socket works, so that others may wait for it."""
        draft = self._path.with_name(".new")
        draft.unlink(missing_ok=True)
        self._listener.bind(str(draft))
        open_to_all(draft)
        self._listener.listen(socket.SOMAXCONN)
        draft.replace(self._path)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):  # Its folder may be gone, or it never opened.
            self._listener.shutdown(socket.SHUT_RDWR)
            self._path.unlink()
        self._listener.close()

    @contextlib.contextmanager
    def caller(self, token: str) -> Iterator[Caller]:
        """With copies of its descriptors, whose numbers could otherwise be reused in mid-call."""
        with self._lock:
            known = self._callers.get(token)
            if known is None:
                raise RepriseError(
                    "the call has no valid token.",
                    "Get one from the socket `door`.",
                    Cause.UNAUTHENTICATED,
                )
            copies = {name: os.dup(fd) for name, fd in known.descriptors.items()}
        try:
            yield Caller(known.user, known.process, copies)
        finally:
            for fd in copies.values():
                os.close(fd)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, uid, gid = _CREDENTIALS.unpack(peer)
            stack.callback(self._count, uid, -1)
            if self._count(uid, 1) > CALLS_PER_USER:
                connection.send(f"refused you have {CALLS_PER_USER} calls open already.".encode())
                return
            # A caller that has ended, or that the agent cannot see, gets an id that never lives.
            process = Process.find(pid) or Process(0, 0)
            user = User(uid, gid, syscalls.peer_groups(connection.fileno()))
            connection.settimeout(_GREETING_SECONDS)
            greeting, fds, _, _ = socket.recv_fds(connection, 256, _MOST_DESCRIPTORS)
            for fd in fds:
                stack.callback(os.close, fd)
            words = greeting.decode(errors="replace").split()
            if words[:1] != ["hello"] or len(set(words[1:])) != len(fds):
                return
            token = secrets.token_urlsafe(24)
            self._callers[token] = Caller(user, process, dict(zip(words[1:], fds, strict=False)))
            stack.callback(self._revoke, token)
            connection.send(f"token {token}".encode())
            connection.settimeout(None)
            connection.recv(1)

    def _count(self, uid: int, change: int) -> int:
        with self._lock:
            self._open[uid] += change
            return self._open[uid]

    def _revoke(self, token: str) -> None:
        with self._lock:
            del self._callers[token]


def open_to_all(path: Path) -> None:
    """A socket. A pod can put a link in its place at any moment."""
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if stat.S_ISSOCK(os.fstat(handle).st_mode):
            os.chmod(f"/proc/self/fd/{handle}", 0o666)
    finally:
        os.close(handle)
