"""Open files in /proc that CRIU cannot open again.

It opens a process's files before it makes its threads, so a thread's are opened afterwards. Those
of a process outside the job, or of a thread that has ended, read as empty.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from reprise_agent.criu.descriptors import descriptors_of
from reprise_agent.criu.images import REMAPS, TREE, Image
from reprise_agent.image.reader import Reader
from reprise_agent.linux import injection
from reprise_proto.v1.criu_pb2 import Descriptor, File, Process, Remap

_PATH = re.compile(rb"/proc/([0-9]+)(?:/task/([0-9]+))?(?:/|\Z)")
_CLOSE_ON_EXEC = 1


@dataclass(frozen=True)
class Late:
    pid: int
    descriptor: Descriptor
    path: bytes
    flags: int
    position: int


def is_of_a_thread(path: bytes) -> bool:
    return bool((found := _PATH.match(path)) and found[2] not in (None, found[1]))


def postpone(reader: Reader, files: list[File]) -> list[Late]:
    opened = [(file, found) for file in files if (found := _PATH.match(file.regular.name))]
    if not opened:
        return []
    pids = {process.pid for process in Image.parse(reader.read_bytes(TREE), Process).entries}
    remaps = Image.parse(reader.read_bytes(REMAPS) if reader.has(REMAPS) else b"", Remap)
    ended, late = {remap.file for remap in remaps.entries}, {}
    for file, found in opened:
        ids, entry = {int(id_) for id_ in found.groups() if id_}, file.regular
        if ids <= pids or (file.id in ended and len(ids) == 1):
            continue
        if all(reader.has(f"core-{id_}.img") for id_ in ids):
            late[file.id] = (entry.name, entry.flags, entry.position)
        entry.name, entry.position = b"/" if entry.flags & os.O_DIRECTORY else b"/dev/null", 0
        entry.ClearField("size")
        entry.ClearField("mode")
    return [
        Late(pid, descriptor, *late[descriptor.file])
        for pid in (pids if late else ())
        for descriptor in descriptors_of(reader, pid)
        if descriptor.file in late
    ]


def open_late(files: list[Late], outer: Mapping[int, int]) -> None:
    for file in files:
        with injection.traced(outer[file.pid]) as process:
            fd = process.call(injection.OPEN, file.path, file.flags)
            process.call(injection.SEEK, fd, file.position, os.SEEK_SET)
            flags = os.O_CLOEXEC if file.descriptor.flags & _CLOSE_ON_EXEC else 0
            process.call(injection.DUP3, fd, file.descriptor.number, flags)
            process.call(injection.CLOSE, fd)
