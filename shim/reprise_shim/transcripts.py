"""Copies of the job's output, for a later run whose file or pipe begins empty."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Container
from functools import partial

from reprise_core.linux import processes
from reprise_core.options.process import LONGEST_TRANSCRIPT
from reprise_proto.errors import RepriseError
from reprise_proto.v1 import process_pb2
from reprise_shim.connection import private_folder
from reprise_shim.relay import write_all
from reprise_shim.scheduler import Script

_BLOCK = 1 << 20


class Transcript:
    def __init__(self, fd: int, *, for_reader: bool) -> None:
        self.fd = fd
        self.for_reader = for_reader
        self._whole = True
        with tempfile.TemporaryFile(dir=private_folder()) as file:
            self._held = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_APPEND)

    def described(self) -> process_pb2.Transcript:
        return process_pb2.Transcript(fd=self.fd, held_as=self._held, for_reader=self.for_reader)

    def add(self, data: bytes) -> None:
        if not self._whole:
            return
        with contextlib.suppress(OSError):
            if os.fstat(self._held).st_size + len(data) <= LONGEST_TRANSCRIPT:
                write_all(self._held, data)
                return
        self._give_up(size=1)  # A byte tells it from one whose beginning was never known.

    def resume(self, filled: Container[int], *, again: bool) -> None:
        """After a restore. `again` if this shim's reader has had the earlier output."""
        self._whole = True
        os.fchmod(self._held, 0o600)
        if self.fd not in filled:
            self._give_up(size=0)
        elif self.for_reader and not again:
            with contextlib.suppress(RepriseError):  # The job's next write meets the same.
                self.print()

    def print(self) -> None:
        os.lseek(self._held, 0, os.SEEK_SET)
        try:
            for block in iter(partial(os.read, self._held, _BLOCK), b""):
                write_all(self.fd, block)
        except BrokenPipeError:
            pass
        except OSError as error:
            raise RepriseError(f"cannot write the job's output: {error.strerror}.") from None

    def _give_up(self, size: int) -> None:
        self._whole = False
        os.fchmod(self._held, 0o600 | stat.S_IXUSR)
        with contextlib.suppress(OSError):
            os.ftruncate(self._held, size)


def begin(script: Script | None) -> list[Transcript]:
    """A script that runs again makes its files and pipes anew. So does whoever types `| tee`."""
    found = []
    for fd in (1,) if os.path.sameopenfile(1, 2) else (1, 2):
        mode = os.fstat(fd).st_mode
        if stat.S_ISFIFO(mode):
            appends = _tee_appends(fd)
            if appends is False or (appends is None and script and not script.pipes_are_appended):
                found.append(Transcript(fd, for_reader=True))
        elif script and stat.S_ISREG(mode):
            found.append(Transcript(fd, for_reader=False))
    return found


def _tee_appends(fd: int) -> bool | None:
    """None if no `tee` reads the pipe."""
    pipe = os.readlink(f"/proc/self/fd/{fd}")
    for pid in processes.owned_by(os.geteuid()):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/0") == pipe and processes.name(pid) == "tee":
                options = (word for word in processes.command(pid)[1] if word.startswith(b"-"))
                return any(w.startswith(b"--a") or (w[:2] != b"--" and b"a" in w) for w in options)
    return None
