"""Empties any number of pipes into a packer.

A buffer for each pipe would exhaust the pool while CRIU is blocked on one more. So a stream gets
a buffer only once it proves large, and the idlest holder is cut short when too many have one.
"""

import fcntl
import os
import select
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from reprise_agent.image.copiers import PIPE_SIZE, Copiers
from reprise_agent.image.cutting import PAGE
from reprise_agent.image.packer import FULL, SMALL, Packer, Stream
from reprise_agent.store.background import Background
from reprise_agent.store.watched import STALL_SECONDS
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration

_HOLDERS = 4


@dataclass
class _Pipe:
    stream: Stream
    start: bytearray = field(default_factory=bytearray)
    large: bool = False
    used: int = 0


class Pump:
    def __init__(self, packer: Packer) -> None:
        self.bytes_read = 0
        self._packer = packer
        self._pipes: dict[int, _Pipe] = {}
        self._buffers: dict[int, memoryview] = {}  # By descriptor, the idlest first.
        self._copiers = Copiers()
        self._changed = threading.Condition()
        self._stopping = False
        self._draining = False
        self._poll = select.epoll()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._poll.register(self._bell, select.EPOLLIN)
        self._thread = Background(self._run, "pump")

    def add(self, stream: Stream, fd: int) -> None:
        """Takes the descriptor over. After a failure it is just closed."""
        with self._changed:
            if self._stopping:
                os.close(fd)
                return
            try:
                os.set_blocking(fd, False)
                self._poll.register(fd, select.EPOLLIN)
            except OSError as error:
                os.close(fd)
                raise RepriseError(
                    f"cannot read {stream.name} as a pipe: {error.strerror}.", cause=Cause.INTERNAL
                ) from None
            self._pipes[fd] = _Pipe(stream)

    def drain(self) -> None:
        """Return when no pipe is open. The thread gives up on those that stay silent."""
        with self._changed:
            self._draining = True
            self._ring()
            self._changed.wait_for(lambda: not self._pipes)
            self._draining = False

    def stop(self) -> None:
        """Have every pipe closed, so that whoever writes to one fails instead of hanging."""
        with self._changed:
            self._ring()
            self._stopping = True

    def join(self) -> None:
        self._thread.result()

    def _stopping_now(self) -> bool:
        with self._changed:
            return self._stopping

    def _ring(self) -> None:
        if not self._stopping:
            os.eventfd_write(self._bell, 1)

    def _run(self) -> None:
        self._packer.guarded(self._pump)
        self._copiers.close()
        with self._changed:
            self._stopping = True
            for fd in (*self._pipes, self._bell):
                os.close(fd)
            self._poll.close()
            self._pipes.clear()
            self._buffers.clear()
            self._changed.notify_all()

    def _pump(self) -> None:
        # Asked after the bell is read, so that no ring is lost.
        while not self._stopping_now():
            ready = self._poll.poll(STALL_SECONDS)
            with self._changed:
                if not ready and self._draining and self._pipes:
                    raise self._silence()
            for fd, _ in ready:
                if fd == self._bell:
                    os.eventfd_read(fd)
                else:
                    with suppress(BlockingIOError):
                        self._read(fd, self._pipes[fd])

    def _read(self, fd: int, pipe: _Pipe) -> None:
        count = self._read_large(fd, pipe) if pipe.large else self._read_small(fd, pipe)
        self.bytes_read += count
        if count:
            return
        if (buffer := self._buffers.pop(fd, None)) is not None:
            self._copiers.settle()
            self._packer.add_buffer(pipe.stream, buffer, pipe.used, ends=True)
        self._packer.add_small(pipe.stream, pipe.start)
        with self._changed:
            self._poll.unregister(fd)
            del self._pipes[fd]
            os.close(fd)
            self._changed.notify_all()

    def _read_small(self, fd: int, pipe: _Pipe) -> int:
        data = os.read(fd, SMALL - len(pipe.start))
        pipe.start += data
        if len(pipe.start) == SMALL:
            pipe.large = True
            # Only now, since pipes' memory counts against a limit that CRIU needs too.
            with suppress(OSError):
                if fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) < PIPE_SIZE:
                    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        return len(data)

    def _read_large(self, fd: int, pipe: _Pipe) -> int:
        buffer = self._buffers.pop(fd, None)
        if buffer is None:
            if len(self._buffers) == _HOLDERS:
                self._cut_short(next(iter(self._buffers)))
            buffer = self._packer.take_buffer()
            pipe.used = len(pipe.start)
            buffer[: pipe.used] = pipe.start
            pipe.start.clear()
        self._buffers[fd] = buffer
        count = self._copiers.read(fd, buffer[pipe.used : FULL])
        pipe.used += count
        if pipe.used == FULL:
            self._copiers.settle()
            pipe.start += self._packer.add_buffer(
                pipe.stream, self._buffers.pop(fd), pipe.used, ends=False
            )
        return count

    def _cut_short(self, fd: int) -> None:
        """At a page boundary, so that the rest of the stream can still be shared."""
        buffer, pipe = self._buffers.pop(fd), self._pipes[fd]
        self._copiers.settle()
        whole = pipe.used - pipe.used % PAGE
        pipe.start += buffer[whole : pipe.used]
        self._packer.add_buffer(pipe.stream, buffer, whole, ends=True)

    def _silence(self) -> RepriseError:
        name = next(iter(self._pipes.values())).stream.name
        return RepriseError(
            f"the writer of {name} neither wrote nor ended for {format_duration(STALL_SECONDS)}.",
            cause=Cause.DEADLINE_EXCEEDED,
        )
