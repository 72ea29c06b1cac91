"""Telling whether two files are copies of each other, at a cost that does not grow with size.

It runs while the job is frozen, on gigabytes of libraries. A large file with no build id is only
sampled, so a change between the samples that keeps its size goes unseen.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from blake3 import blake3

from reprise_agent.linux.credentials import confined_to
from reprise_proto.v1.node_pb2 import MappedFile

# Manifests hold hashes made with these: see node.proto.
_BLOCK = 16 << 10
_BLOCKS = 4
_HASH_BYTES = 16

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<32xQ16xH6x")  # e_phoff, e_phnum
_SEGMENT = struct.Struct("<I4xQ16xQ8xQ")  # p_type, p_offset, p_filesz, p_align
_NOTE = struct.Struct("<III")  # n_namesz, n_descsz, n_type
_PT_NOTE = 4
_NT_GNU_BUILD_ID = 3
_MOST_SEGMENTS = 64
_LONGEST_NOTES = 4096


@contextmanager
def opened(path: bytes, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def identify(root: int, path: bytes) -> MappedFile:
    """Of `path` below the open folder `root`. Raises OSError unless it is a readable plain file."""
    with ExitStack() as stack:
        # Opening a FIFO blocks and opening a device has effects; O_PATH does neither.
        with confined_to(root):
            handle = stack.enter_context(opened(path.lstrip(b"/"), os.O_PATH, root))
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a plain file")
        file = MappedFile(path=path, size_bytes=status.st_size)
        # O_NONBLOCK, or a lease on the file would hold the call up.
        with opened(b"/proc/self/fd/%d" % handle, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
            if build_id := _build_id(descriptor, status.st_size):
                file.build_id = build_id
            else:
                file.sample_hash = _sample_hash(descriptor, status.st_size)
    return file


def _build_id(descriptor: int, size: int) -> bytes:
    """Empty if there is none. The file is the job's, so no number in it is trusted."""

    def read(offset: int, length: int) -> bytes:
        return os.pread(descriptor, length, offset) if offset + length <= size else b""

    header = read(0, _ELF_HEADER.size)
    if not header.startswith(_ELF64_LITTLE_ENDIAN):
        return b""
    try:
        table, count = _ELF_HEADER.unpack(header)
        segments = read(table, min(count, _MOST_SEGMENTS) * _SEGMENT.size) if count else b""
        for kind, offset, length, alignment in _SEGMENT.iter_unpack(segments):
            if kind == _PT_NOTE and length:
                notes = read(offset, min(length, _LONGEST_NOTES))
                if found := _build_id_among(notes, 8 if alignment == 8 else 4):
                    return found
    except struct.error:
        pass  # It shrank while it was being read.
    return b""


def _build_id_among(notes: bytes, alignment: int) -> bytes:
    position = 0
    while position + _NOTE.size <= len(notes):
        name_length, length, kind = _NOTE.unpack_from(notes, position)
        name = position + _NOTE.size
        value = (name + name_length + alignment - 1) & -alignment
        if kind == _NT_GNU_BUILD_ID and notes[name : name + name_length] == b"GNU\0":
            return notes[value : value + length]
        position = (value + length + alignment - 1) & -alignment
    return b""


def _sample_hash(descriptor: int, size: int) -> bytes:
    if size <= _BLOCKS * _BLOCK:
        sample = os.pread(descriptor, size, 0)
    else:
        offsets = (i * (size - _BLOCK) // (_BLOCKS - 1) for i in range(_BLOCKS))
        sample = b"".join(os.pread(descriptor, _BLOCK, offset) for offset in offsets)
    return blake3(sample).digest(_HASH_BYTES)
