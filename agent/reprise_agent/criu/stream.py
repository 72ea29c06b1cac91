"""CRIU's side of `--stream`: for each image file a name, and then one end of a pipe."""

import contextlib
import fcntl
import mmap
import os
import socket
import struct

from reprise_agent.criu.images import decoded
from reprise_agent.store.protocol import LOAN, address_of
from reprise_core.linux import syscalls
from reprise_proto.v1.criu_pb2 import StreamReply, StreamRequest

_LENGTH = struct.Struct("=I")
_LONGEST_REQUEST = 4096
_PAGES = "pages-"


class BrokenOff(ConnectionError):
    """CRIU has ended in the middle of a request."""


def next_name(connection: socket.socket) -> str | None:
    """None at the end of the requests."""
    header = connection.recv(_LENGTH.size, socket.MSG_WAITALL)
    if len(header) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(header)
    body = connection.recv(min(length, _LONGEST_REQUEST), socket.MSG_WAITALL)
    if len(body) != length:
        raise BrokenOff
    name: str | bytes = decoded(body, StreamRequest).name  # Bytes, if it is not UTF-8.
    return os.fsdecode(name)


def answer(connection: socket.socket, exists: bool) -> None:
    body = StreamReply(exists=exists).SerializeToString()
    connection.sendall(_LENGTH.pack(len(body)) + body)


def receive_pipe(connection: socket.socket, name: str) -> int:
    _, fds, _, _ = socket.recv_fds(connection, 1, 1, socket.MSG_CMSG_CLOEXEC)
    if not fds:
        raise BrokenOff
    if name.startswith(_PAGES):
        with contextlib.suppress(PermissionError):  # Past the user's allowance it is only slower.
            fcntl.fcntl(fds[0], fcntl.F_SETPIPE_SZ, LOAN)
    return fds[0]


def feed(pipe: int, name: str, chunk: memoryview) -> None:
    """Pages are lent, since CRIU copies them out. Other files it may splice on into the job."""
    lends = name.startswith(_PAGES) and isinstance(chunk.obj, mmap.mmap)
    done = 0
    while done < len(chunk):
        if lends:
            done += syscalls.lend_to_pipe(pipe, address_of(chunk) + done, len(chunk) - done)
        else:
            done += os.write(pipe, chunk[done:])
