"""Reading one log. `native/undo/table.h` says what each kind of record means."""

import enum
import hashlib
import hmac
import os
import struct
from collections.abc import Container, Iterator, MutableMapping
from dataclasses import dataclass, field

from reprise_agent.files.view import View, blocks

_BATCH = struct.Struct("<16sqq")
_RECORD = struct.Struct("<HHIIIqQqqqII")
_TAG_BYTES = 16
_PAGE = 4096
_LARGEST_BATCH = 1 << 18


class Kind(enum.IntEnum):
    CREATED = 1
    CANCELLED = enum.auto()
    REMOVED = enum.auto()
    RENAMED = enum.auto()
    EXCHANGED = enum.auto()
    TOUCHED = enum.auto()
    ANCHOR = enum.auto()
    BLOCK = enum.auto()
    COPIED = enum.auto()
    LINKED = enum.auto()
    APPENDED = enum.auto()
    SHORTENED = enum.auto()
    CHANGING = enum.auto()
    SETTLED = enum.auto()
    MAPPED = enum.auto()
    OTHERS = enum.auto()
    LISTED = enum.auto()
    DEFERRING = enum.auto()
    CAUGHT_UP = enum.auto()
    ENDED = enum.auto()


class Damaged(Exception):
    """The log was altered."""


@dataclass(eq=False)
class Log:
    path: bytes
    sequence: int
    part: int
    file: tuple[int, int] = (0, 0)
    """Its device and inode, since two mounts may show it."""
    written_ns: int = 0
    """When it last was, by the clock of its file system."""
    lost_tail: bool = False
    """Its node died while some records followed their changes."""
    left_behind: bool = False
    """At an earlier visit to this node. The image has the job's own scratch, whatever it says."""
    unsynced: Container[int] = ()
    """Inodes that the job's own writes may have changed after the recorder last saw them."""
    unrecorded: MutableMapping[int, int] = field(default_factory=dict)
    """Its stretch's."""
    records: list["Record"] = field(default_factory=list)

    @property
    def folder(self) -> bytes:
        return os.path.dirname(self.path)


@dataclass(slots=True, eq=False)
class Record:
    log: Log
    kind: int
    path: bytes
    data: bytes
    """Empty for a block, which stays in the log: `size` bytes at `check`, or with 0 a hole."""
    id: int
    mode: int
    time: int
    inode: int
    size: int
    mtime: int
    offset: int
    check: int
    fresh: int


def read_log(view: View, log: Log, key: bytes) -> None:
    """Fills `log` in. A last batch that a power cut has torn is of changes not yet made."""
    with view.opened(log.path) as fd:
        status = view.do(os.fstat, fd)
        log.file, log.written_ns = (status.st_dev, status.st_ino), status.st_mtime_ns
        for at, batch in _batches(fd, key):
            log.records += _records(log, batch, at)
    for record in log.records:
        if record.kind in (Kind.DEFERRING, Kind.CAUGHT_UP, Kind.ENDED):
            log.lost_tail = record.kind == Kind.DEFERRING


def _batches(fd: int, key: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while len(head := os.pread(fd, _BATCH.size, at)) == _BATCH.size:
        tag, offset, size = _BATCH.unpack(head)
        plausible = offset == at and 0 < size <= _LARGEST_BATCH
        body = os.pread(fd, size, at + _BATCH.size) if plausible else b""
        digest = hashlib.blake2s(head[_TAG_BYTES:] + body, key=key, digest_size=_TAG_BYTES)
        if not hmac.compare_digest(digest.digest(), tag):
            if (plausible and _is_cut_short(body, size, at)) or _is_unwritten(fd, at, len(body)):
                return
            raise Damaged
        yield at + _BATCH.size, body
        at += _BATCH.size + size


def _is_cut_short(body: bytes, size: int, at: int) -> bool:
    """And not a whole batch whose size was altered, which another would follow or a record end."""
    end = 0
    while end + _RECORD.size <= len(body):
        kind, path_size, data_size = _RECORD.unpack_from(body, end)[:3]
        if not 0 < kind <= Kind.ENDED:
            return False
        end += -(-(_RECORD.size + path_size + data_size) // 8) * 8
    return len(body) < size and (end != len(body) or (at + _BATCH.size + end) % 512 == 0)


def _is_unwritten(fd: int, at: int, size: int) -> bool:
    """A file system may keep a file's new size, and lose its new bytes or its last pages."""
    last_page = (at + _BATCH.size + size - 1) // _PAGE * _PAGE
    return not any(block.strip(b"\0") for block in blocks(fd, max(at, last_page)))


def _records(log: Log, batch: bytes, batch_at: int) -> Iterator[Record]:
    at = 0
    while at + _RECORD.size <= len(batch):
        kind, path_size, data_size, *fields = _RECORD.unpack_from(batch, at)
        data_at = at + _RECORD.size + path_size
        path, data = batch[at + _RECORD.size : data_at], batch[data_at : data_at + data_size]
        record = Record(log, kind, path, data, *fields)
        if kind == Kind.BLOCK:
            hole = not data.strip(b"\0")
            record.data, record.size, record.check = (
                b"",
                data_size,
                0 if hole else batch_at + data_at,
            )
        yield record
        at = -(-(data_at + data_size) // 8) * 8
