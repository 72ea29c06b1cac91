"""Bytes that wait in the job's own ptys.

CRIU would write them back through the line discipline, which echoes and translates them again. It
also stops at 16 KiB and at an unfinished line. So preloads/dump.c hides them from it.
"""

import contextlib
import fcntl
import os
import select
import struct
import termios
import time
from collections.abc import Iterator, Mapping, Sequence

from reprise_core.linux import processes, syscalls
from reprise_proto.errors import RepriseError
from reprise_proto.v1.supplement_pb2 import Supplement

_NUMBER, _PEER, _GET_PACKETS = 0x80045430, 0x5441, 0x80045438
_INPUT, _OUTPUT, _LOCAL, _CHARACTERS = 0, 1, 3, 6
_EDITING = (termios.VERASE, termios.VKILL, termios.VWERASE, termios.VLNEXT, termios.VREPRINT)
_PIECE = 256
"""The kernel's buffers hold most in pieces of this size."""
_ROOM_SECONDS, _SETTLE_SECONDS = 5.0, 0.02


def capture(pids: list[int]) -> Iterator[Supplement.Pty]:
    """They can only be read by taking them out, so they are put back."""
    held = [(pid, *each) for pid in pids for each in processes.descriptors(pid).items()]
    names, seen = {name for _, _, name in held}, set()
    for pid, fd, _ in (each for each in held if each[2] in ("/dev/ptmx", "/dev/pts/ptmx")):
        with _borrowed(pid, fd) as master:
            number = _ask(master, _NUMBER)
            if number in seen or not (f"/dev/pts/{number}" in names or _waits(master)):
                continue
            seen.add(number)
            with _slave_of(master) as slave:
                with _unprocessed(slave, by_lines=False):
                    saved = Supplement.Pty(input=_drained(slave), output=_drained(master))
                _refill(master, slave, saved)
        if saved.ByteSize():
            saved.place.pid, saved.place.fd = processes.inner_pid(pid), fd
            yield saved


def restore(saved: Sequence[Supplement.Pty], outer: Mapping[int, int]) -> None:
    for each in saved:
        with _borrowed(outer[each.place.pid], each.place.fd) as master, _slave_of(master) as slave:
            _refill(master, slave, each)


def _refill(master: int, slave: int, saved: Supplement.Pty) -> None:
    with _unprocessed(slave, by_lines=True) as end_of_file:
        _write(slave, saved.output)
        _write(master, saved.input.replace(b"\0", end_of_file))
        if saved.input:  # A kernel thread takes it on. Asking waits for that, unless it has begun.
            _waits(slave)
            time.sleep(_SETTLE_SECONDS)


@contextlib.contextmanager
def _unprocessed(slave: int, *, by_lines: bool) -> Iterator[bytes]:
    """Yields what to write for a zero: among lines, that is the mark that ^D has left."""
    own, plain = termios.tcgetattr(slave), termios.tcgetattr(slave)
    plain[_INPUT] &= termios.IXON | termios.IXANY
    plain[_OUTPUT] = 0
    plain[_LOCAL] &= termios.ICANON * by_lines
    for character in _EDITING:
        plain[_CHARACTERS][character] = 0
    termios.tcsetattr(slave, termios.TCSANOW, plain)
    try:
        yield own[_CHARACTERS][termios.VEOF] if own[_LOCAL] & termios.ICANON else b"\0"
    finally:
        termios.tcsetattr(slave, termios.TCSANOW, own)


def _drained(end: int) -> bytes:
    data = b""
    while count := _waits(end):
        data += os.read(end, count)
    return data


def _waits(end: int) -> int:
    (events := select.poll()).register(end, select.POLLIN)
    events.poll(0)  # It brings in what is on its way.
    return _ask(end, termios.FIONREAD)


def _write(end: int, data: bytes) -> None:
    deadline = time.monotonic() + _ROOM_SECONDS
    while data:
        try:
            data = data[os.write(end, data[:_PIECE]) :]
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise RepriseError(
                    f"{len(data)} unread bytes did not fit back into one of the job's ptys."
                ) from None
            time.sleep(_SETTLE_SECONDS)


@contextlib.contextmanager
def _borrowed(pid: int, fd: int) -> Iterator[int]:
    """A master that does not block, and is not in packet mode."""
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, master := syscalls.copy_descriptor(pid, fd))
        undo.callback(os.set_blocking, master, os.get_blocking(master))
        os.set_blocking(master, False)
        if _ask(master, _GET_PACKETS):
            undo.callback(fcntl.ioctl, master, termios.TIOCPKT, struct.pack("i", 1))
            fcntl.ioctl(master, termios.TIOCPKT, struct.pack("i", 0))
        yield master


@contextlib.contextmanager
def _slave_of(master: int) -> Iterator[int]:
    slave = fcntl.ioctl(master, _PEER, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        yield slave
    finally:
        os.close(slave)


def _ask(end: int, request: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(end, request, bytes(4)))[0])
