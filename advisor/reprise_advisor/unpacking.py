"""The text in a user's file, however it was packed, and a way to write one."""

import bz2
import codecs
import contextlib
import csv
import datetime
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import python_calamine
import zstandard

from reprise_proto.errors import Cause, RepriseError

STANDARD_INPUT = Path("-")

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(
        file, read_across_frames=True
    ),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ZIP, _OLD_WORKBOOK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_DAMAGE = (
    *(EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, gzip.BadGzipFile),
    *(zipfile.BadZipFile, tarfile.TarError, python_calamine.CalamineError),
)


class Sheet(io.StringIO):
    """One of a workbook's, as CSV."""


def read_each(path: Path, read: Callable[[str, TextIO], None]) -> None:
    """Calls `read` with the name and text of a file, or of each in a folder or archive."""
    try:
        if path == STANDARD_INPUT:
            _unpack("standard input", sys.stdin.buffer, read)
        elif path.is_dir():
            for file in sorted(path.iterdir()):
                if _is_content(file.name):
                    read_each(file, read)
        else:
            with path.open("rb") as binary:
                _unpack(str(path), binary, read)
    except _DAMAGE as error:
        raise RepriseError(
            f"{path} is damaged or cut short: {error}.", "Copy it again.", Cause.DATA_LOSS
        ) from None
    except OSError as error:
        raise RepriseError(
            f"cannot read {path}: {error.strerror or error}.", cause=Cause.INVALID_ARGUMENT
        ) from None


@contextlib.contextmanager
def writing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    try:
        with path.open("w", encoding=encoding, errors="replace", newline="") as file:
            yield file
    except OSError as error:
        raise RepriseError(f"cannot write {path}: {error.strerror}.") from None


def _unpack(name: str, file: Any, read: Callable[[str, TextIO], None]) -> None:
    head = file.read(1024)
    stream = io.BufferedReader(_Rewound(head, file), 1 << 20)
    if decompress := next((d for mark, d in _DECOMPRESSORS.items() if head.startswith(mark)), None):
        _unpack(name, decompress(stream), read)
    elif head.startswith((_ZIP, _OLD_WORKBOOK)):
        _unzip(name, io.BytesIO(stream.read()), read)
    elif head[257:262] == b"ustar":
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if member.isfile() and _is_content(member.name):
                    _unpack(f"{name}/{member.name}", archive.extractfile(member), read)
    else:
        read(name, io.TextIOWrapper(stream, _encoding(head), errors="replace"))


def _unzip(name: str, file: io.BytesIO, read: Callable[[str, TextIO], None]) -> None:
    if zipfile.is_zipfile(file) or file.getbuffer()[:4] == _ZIP:
        archive = zipfile.ZipFile(file)
        if not {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            for member in archive.infolist():
                if member.flag_bits & 1:
                    raise RepriseError(f"{name} has a password.", "Unpack it first.")
                if not member.is_dir() and _is_content(member.filename):
                    _unpack(f"{name}/{member.filename}", archive.open(member), read)
            return
    file.seek(0)
    workbook = python_calamine.CalamineWorkbook.from_filelike(file)
    for sheet in workbook.sheet_names:
        if rows := workbook.get_sheet_by_name(sheet).to_python():
            text = Sheet()
            csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
            text.seek(0)
            read(f"{name}/{sheet}", text)


def _cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _is_content(name: str) -> bool:
    """Not what a desktop leaves beside a file."""
    return not Path(name).name.startswith((".", "~$"))


def _encoding(head: bytes) -> str:
    """UTF-16 without a mark shows in its zeros, since column names are ASCII."""
    for zeros, encoding in ((head[1:8:2], "utf-16-le"), (head[0:8:2], "utf-16-be")):
        if zeros == bytes(4):
            return encoding
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back. A pipe cannot seek, and `peek` may come short."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto(buffer))
