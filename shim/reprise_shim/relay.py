"""Moving bytes between the shim's standard streams and the job's pipes."""

import contextlib
import os
import select
import shutil
import stat
import subprocess
import threading
import time
from collections.abc import Callable

_BLOCK = 1 << 16
_LINGER_SECONDS = 0.5


class OutputRelay:
    """Owns `source`. If the target fails it closes that, so the job's next write fails too."""

    def __init__(self, source: int, target: int, say: Callable[[str], None]) -> None:
        self._source = source
        self.target = target
        self.write: Callable[[int, bytes], int] = os.write
        self.transcribe: Callable[[bytes], None] | None = None
        self.failed = False
        self._say = say
        self._to_file, self._from_pipe = _is(stat.S_ISREG, target), _is(stat.S_ISFIFO, source)
        self._job_ended_at: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Returns once all that the job wrote is delivered, however slow the reader."""
        self._job_ended_at = time.monotonic()
        if self._thread.ident is None:
            os.close(self._source)
        else:
            self._thread.join()

    def _run(self) -> None:
        events = select.poll()
        events.register(self._source, select.POLLIN)
        try:
            while True:
                ended_at = self._job_ended_at
                if events.poll(100) and not self._move():
                    return
                if ended_at and time.monotonic() - ended_at > _LINGER_SECONDS:
                    self._hand_over(events)
                    return
        except BrokenPipeError:
            pass
        except OSError as error:
            self.failed = True
            self._say(f"cannot write the job's output: {error.strerror}.")
        finally:
            os.close(self._source)

    def _move(self) -> bool:
        from reprise_core.linux import syscalls  # Reporter imports this module on any OS.

        # A checkpoint takes an empty pipe to mean that the file and the transcript have it all.
        peeks = self._from_pipe and (self._to_file or self.transcribe)
        if peeks:
            data = syscalls.peek(self._source)
        else:
            try:
                data = os.read(self._source, _BLOCK)
            except OSError:  # How a terminal says that its other side is closed.
                return False
        if self.transcribe:
            self.transcribe(data)
        if self._to_file:
            write_all(self.target, data, self.write)
        if peeks and data:
            os.read(self._source, len(data))
        if not self._to_file:
            write_all(self.target, data, self.write)
        return bool(data)

    def _hand_over(self, events: "select.poll") -> None:
        """What the job left in the background still writes, and would without Reprise too."""
        for _ in range(16):  # A pipe holds at most this many blocks.
            if events.poll(0) and not self._move():
                return
        cat = shutil.which("cat", path=os.defpath) or "cat"
        subprocess.Popen([cat], stdin=self._source, stdout=self.target, stderr=subprocess.DEVNULL)


def relay_input(sink: int, at_end: bytes = b"") -> None:
    """From stdin to `sink`, which it takes over. It never ends a process by being unfinished."""

    def run() -> None:
        with contextlib.suppress(OSError):
            while _move_input(sink):
                pass
            os.write(sink, at_end)
        os.close(sink)

    threading.Thread(target=run, daemon=True).start()


def write_all(fd: int, data: bytes, write: Callable[[int, bytes], int] = os.write) -> None:
    """Also to a descriptor that somebody has made non-blocking."""
    while data:
        try:
            data = data[write(fd, data) :]
        except BlockingIOError:
            _wait(fd, select.POLLOUT)


def _move_input(sink: int) -> bool:
    """By splice where it works, so that no byte is in the shim when a checkpoint looks."""
    _wait(0, select.POLLIN)
    _wait(sink, select.POLLOUT)
    try:
        if _is(stat.S_ISFIFO, sink) and not _is(stat.S_ISCHR, 0):
            return os.splice(0, sink, _BLOCK) > 0
        data = os.read(0, select.PIPE_BUF)
    except BlockingIOError:
        return True
    write_all(sink, data)
    return bool(data)


def _wait(fd: int, event: int) -> None:
    events = select.poll()
    events.register(fd, event)
    events.poll()


def _is(kind: Callable[[int], bool], fd: int) -> bool:
    return kind(os.fstat(fd).st_mode)
