"""CRIU's small image files: eight bytes of magic, then messages, each after its length."""

import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from google.protobuf.message import DecodeError, Message

from reprise_proto.errors import Cause, RepriseError

Entry = TypeVar("Entry", bound=Message)

FILES = "files.img"
TERMINALS = "tty-info.img"
TREE = "pstree.img"
REMAPS = "remap-fpath.img"

_MAGIC_BYTES = 8
_LENGTH = struct.Struct("=I")


@dataclass
class Image(Generic[Entry]):
    magic: bytes
    entries: list[Entry]
    rest: bytes = b""
    """What follows the messages."""

    @classmethod
    def parse(cls, data: bytes, kind: type[Entry], most: int | None = None) -> "Image[Entry]":
        entries: list[Entry] = []
        at = _MAGIC_BYTES
        while at < len(data) and len(entries) != most:
            length = int.from_bytes(data[at : at + _LENGTH.size], sys.byteorder)
            at += _LENGTH.size + length
            if at > len(data):
                raise _malformed(kind)
            entries.append(decoded(data[at - length : at], kind))
        if most and not entries:
            raise _malformed(kind)
        return cls(data[:_MAGIC_BYTES], entries, data[at:])

    def __bytes__(self) -> bytes:
        bodies = (entry.SerializeToString() for entry in self.entries)
        return b"".join([self.magic, *(_LENGTH.pack(len(b)) + b for b in bodies), self.rest])


def decoded(data: bytes, kind: type[Entry]) -> Entry:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _malformed(kind) from None


def _malformed(kind: type[Message]) -> RepriseError:
    what = f"CRIU's {kind.DESCRIPTOR.name} message is cut short or malformed."
    return RepriseError(what, cause=Cause.INTERNAL)


class ImageSource(Protocol):
    def has(self, name: str) -> bool: ...
    def read(self, name: str) -> Iterator[memoryview]:
        """Only bytes that are authentic."""


class Edited:
    """A source in which some files are replaced, and in which others get a new first message."""

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self._replaced: dict[str, Callable[[], Iterable[memoryview]]] = {}
        self._edits: dict[str, Callable[[bytes], bytes]] = {}

    def replace(self, name: str, data: bytes) -> None:
        self._replaced[name] = lambda: [memoryview(data)]

    def replace_lazily(self, name: str, read: Callable[[], Iterable[memoryview]]) -> None:
        self._replaced[name] = read

    def edit_first(self, prefix: str, kind: type[Entry], edit: Callable[[Entry], None]) -> None:
        """In every file whose name begins with `prefix`."""

        def edited(head: bytes) -> bytes:
            image = Image.parse(head, kind, most=1)
            edit(image.entries[0])
            return bytes(image)

        self._edits[prefix] = edited

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def read(self, name: str) -> Iterator[memoryview]:
        if name in self._replaced:
            yield from self._replaced[name]()
            return
        chunks = self._source.read(name)
        for prefix, edit in self._edits.items():
            if name.startswith(prefix):
                yield memoryview(edit(_through_first_message(chunks)))
        yield from chunks


def _through_first_message(chunks: Iterable[memoryview]) -> bytes:
    head, start = b"", _MAGIC_BYTES + _LENGTH.size
    for chunk in chunks:
        head += chunk
        if len(head) >= start and len(head) >= start + _LENGTH.unpack_from(head, _MAGIC_BYTES)[0]:
            break
    return head
