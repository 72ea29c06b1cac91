"""The memory that a job shares with its recorder: the first part of `native/undo/table.h`.

The job can write to it, so it is read and not mapped, and nothing in it is trusted.
"""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reprise_agent.linux.credentials import User, acting_as
from reprise_core.linux.native import TABLE_FD
from reprise_core.linux.processes import Process

_MAGIC = b"RPTABLE1"
_OUTSIDER = 1 << 30
_OWNED_AT, _OWNED_BYTES, _UNIT = 36864, 12 << 20, 64
_OWNED = struct.Struct("<4xHH")
_WRITTEN, _MADE = 1, 2


class _Stretch(ctypes.Structure):
    _fields_ = (
        ("sequence", ctypes.c_uint64),
        ("key", ctypes.c_char * 32),
        ("name", ctypes.c_char * 64),
        ("job", ctypes.c_char * 64),
        ("home", ctypes.c_char * 1024),
        ("known", ctypes.c_char * 8192),
        ("ignored", ctypes.c_char * 4096),
    )


class _Head(ctypes.Structure):
    _fields_ = (
        ("magic", ctypes.c_char * 8),
        *((name, ctypes.c_uint32) for name in ("lock", "closed", "in_flight", "epoch")),
        *((name, ctypes.c_uint32) for name in ("raised", "heard", "filtered", "owned_lost")),
        ("owned_used", ctypes.c_uint32),
        ("report_sequence", ctypes.c_uint64),
        ("report_is_gap", ctypes.c_uint64),
        ("report", ctypes.c_char * 2048),
        ("init", ctypes.c_char * 32),
        ("watched", ctypes.c_char * 4096),
        ("stretches", _Stretch * 2),
    )


class Report(NamedTuple):
    number: int
    sequence: int
    is_gap: bool
    text: bytes
    """Why a change was missed, or else a new folder with a log."""


class Owned(NamedTuple):
    """In the node's shared scratch. A folder that the job made stands for all that is in it."""

    made: frozenset[bytes]
    written: frozenset[bytes]


class Table:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.status = os.fstat(fd)

    @property
    def filtered(self) -> bool:
        """Whether a seccomp filter traps the calls that the library does not see."""
        return bool(self._number("filtered"))

    @property
    def is_logging(self) -> bool:
        return bool(self._number("epoch"))

    @property
    def is_locked(self) -> bool:
        """By one of the job's own threads."""
        return 0 < self._number("lock") < _OUTSIDER

    @property
    def has_changes_in_flight(self) -> bool:
        return 0 < self._number("in_flight") < 1 << 31

    @property
    def watched(self) -> list[bytes]:
        return self._read("watched").partition(b"\0\0")[0].strip(b"\0").split(b"\0")

    def set_gate(self, closed: bool) -> None:
        self._set("closed", closed)

    def owned(self) -> Owned | None:
        """None if the job may have made more."""
        if self._number("owned_lost"):
            return None
        size = min(_UNIT * (self._number("owned_used") + 1), _OWNED_BYTES)
        data, at = os.pread(self._fd, size, _OWNED_AT), _UNIT
        found: dict[int, set[bytes]] = {_MADE: set(), _WRITTEN: set()}
        while at + _UNIT <= len(data):
            units, kind = _OWNED.unpack_from(data, at)
            start, at = at + _OWNED.size, at + _UNIT * max(1, units)
            found.get(kind, set()).add(os.path.normpath(data[start:at].partition(b"\0")[0]))
        return Owned(frozenset(found[_MADE]), frozenset(found[_WRITTEN]))

    def begin(self, sequence: int, texts: dict[str, bytes], lists: dict[str, list[bytes]]) -> None:
        """A new stretch, while the job is frozen. A list loses what it has no room for."""
        epoch = self._number("epoch") % 0xFFFF_FFFE + 1
        stretch = bytearray(_Stretch(sequence))
        fitted = {
            name: _fitted(items, getattr(_Stretch, name).size) for name, items in lists.items()
        }
        for name, text in (texts | fitted).items():
            field = getattr(_Stretch, name)
            if len(text) <= field.size:
                stretch[field.offset : field.offset + len(text)] = text
        os.pwrite(self._fd, stretch, _Head.stretches.offset + epoch % 2 * len(stretch))
        self._set("in_flight", 0)
        self._set("epoch", epoch)

    def reset(self) -> None:
        """Of a restored job, whose table still tells of the run before."""
        for name in ("epoch", "lock", "closed", "raised", "heard"):
            self._set(name, 0)

    def report(self) -> Report | None:
        if (number := self._number("raised")) == self._number("heard"):
            return None
        sequence, is_gap = self._number("report_sequence"), self._number("report_is_gap")
        return Report(number, sequence, bool(is_gap), self._read("report").partition(b"\0")[0])

    def acknowledge(self, report: Report) -> None:
        self._set("heard", report.number)

    def raise_gap(self, sequence: int, why: bytes) -> None:
        """While the job is frozen, so that its user hears of it as of any other."""
        os.pwrite(self._fd, why[: _Head.report.size - 1] + b"\0", _Head.report.offset)
        self._set("report_sequence", sequence)
        self._set("report_is_gap", True)
        self._set("raised", (self._number("raised") + 1) % (1 << 32))

    def _read(self, name: str) -> bytes:
        field = getattr(_Head, name)
        return os.pread(self._fd, field.size, field.offset)

    def _number(self, name: str) -> int:
        return int.from_bytes(self._read(name), "little")

    def _set(self, name: str, value: int) -> None:
        field = getattr(_Head, name)
        os.pwrite(self._fd, value.to_bytes(field.size, "little"), field.offset)


def _fitted(items: Iterable[bytes], size: int) -> bytes:
    text = b""
    for item in items:
        text += item + b"\0" if len(text) + len(item) + 3 <= size else b""
    return text


@contextlib.contextmanager
def table_of(init: Process, user: User) -> Iterator[Table | None]:
    """None for a job that was started without one. The user chooses what the descriptor is."""
    with contextlib.ExitStack() as stack:
        table = None
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            stack.callback(
                os.close, handle := os.open(f"/proc/{init.pid}/fd/{TABLE_FD}", os.O_PATH)
            )
            if stat.S_ISREG(os.fstat(handle).st_mode):
                with acting_as(user):
                    fd = os.open(f"/proc/self/fd/{handle}", os.O_RDWR | os.O_NONBLOCK)
                stack.callback(os.close, fd)
                table = Table(fd) if os.pread(fd, len(_MAGIC), 0) == _MAGIC else None
        yield table
