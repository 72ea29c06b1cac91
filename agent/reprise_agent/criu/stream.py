"""CRIU's side of `--stream`: for each image file a name, and then one end of a pipe."""

import contextlib
import fcntl
import os
import socket
import struct

from reprise_agent.criu.images import decoded
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.criu_pb2 import StreamReply, StreamRequest

_LENGTH = struct.Struct("=I")
_LONGEST_REQUEST = 4096
_PIPE_BYTES = 1 << 20


def next_name(connection: socket.socket) -> str | None:
    """None at the end of the requests."""
    header = connection.recv(_LENGTH.size, socket.MSG_WAITALL)
    if len(header) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(header)
    body = connection.recv(min(length, _LONGEST_REQUEST), socket.MSG_WAITALL)
    if len(body) != length:
        raise RepriseError("CRIU broke off a request for an image file.", cause=Cause.INTERNAL)
    name: str | bytes = decoded(body, StreamRequest).name  # Bytes, if it is not UTF-8.
    return os.fsdecode(name)


def answer(connection: socket.socket, exists: bool) -> None:
    body = StreamReply(exists=exists).SerializeToString()
    connection.sendall(_LENGTH.pack(len(body)) + body)


def receive_pipe(connection: socket.socket, name: str) -> int:
    _, fds, _, _ = socket.recv_fds(connection, 1, 1, socket.MSG_CMSG_CLOEXEC)
    if not fds:
        raise RepriseError(f"CRIU sent no pipe for {name}.", cause=Cause.INTERNAL)
    if name.startswith("pages-"):
        with contextlib.suppress(PermissionError):  # Past the user's allowance it is only slower.
            fcntl.fcntl(fds[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return fds[0]
