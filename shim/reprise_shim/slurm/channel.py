"""Messages between the nodes of a job. The framing stays: restored servers meet new clients."""

import contextlib
import socket
import struct
import threading

_HEADER = struct.Struct("!BI")


class Channel:
    """Messages of several kinds on one connection."""

    def __init__(self, connection: socket.socket) -> None:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._lock = threading.Lock()

    def send(self, kind: int, data: bytes = b"") -> None:
        with self._lock, contextlib.suppress(OSError):  # Receiving will tell.
            self.connection.sendall(_HEADER.pack(kind, len(data)) + data)

    def receive(self) -> tuple[int, bytes] | None:
        """None once the other end is gone."""
        if header := self.exactly(_HEADER.size):
            kind, size = _HEADER.unpack(header)
            if (data := self.exactly(size)) is not None:
                return kind, data
        return None

    def exactly(self, size: int) -> bytes | None:
        data = b""
        with contextlib.suppress(OSError):
            while len(data) < size and (more := self.connection.recv(size - len(data))):
                data += more
        return data if len(data) == size else None
