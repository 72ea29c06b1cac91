"""CRIU makes each eventfd again without semaphore mode, and with 32 bits of its count.

So the worker makes those, and CRIU inherits them as if they were files.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from reprise_agent.criu.descriptors import TABLES, descriptors_of
from reprise_agent.criu.images import Edited, Image
from reprise_agent.image.reader import Reader
from reprise_core.linux import processes, syscalls
from reprise_proto.v1.criu_pb2 import Descriptor, File, Regular
from reprise_proto.v1.supplement_pb2 import Supplement

_REGULAR = 1
_LARGEST_RESTORED = 2**32 - 1


def semaphores(pids: list[int]) -> Iterator[Supplement.Place]:
    for pid in pids:
        for fd, name in processes.descriptors(pid).items():
            if name == "anon_inode:[eventfd]" and _is_semaphore(pid, fd):
                yield Supplement.Place(pid=processes.inner_pid(pid), fd=fd)


def _is_semaphore(pid: int, fd: int) -> bool:
    _, told, mode = Path(f"/proc/{pid}/fdinfo/{fd}").read_text().partition("eventfd-semaphore:")
    if told:
        return mode.split()[0] == "1"
    with contextlib.suppress(OSError), open(syscalls.copy_descriptor(pid, fd)) as counter:
        return counts_one_by_one(counter.fileno())
    return False


def counts_one_by_one(fd: int) -> bool:
    """Before Linux 6.5 only a read tells. The count is left as it was."""
    os.eventfd_write(fd, 2)
    if (taken := os.eventfd_read(fd)) == 1:
        os.eventfd_read(fd)
    elif taken > 2:
        os.eventfd_write(fd, taken - 2)
    return taken == 1


def replace(
    places: Sequence[Supplement.Place],
    reader: Reader,
    files: list[File],
    image: Edited,
    lifetime: contextlib.ExitStack,
) -> dict[str, int]:
    """Returns the descriptors for CRIU to inherit, by their keys."""
    vast = {file.id for file in files if file.eventfd.counter > _LARGEST_RESTORED}
    if not (places or vast):
        return {}
    counting = {
        descriptor.file
        for place in places
        for descriptor in descriptors_of(reader, place.pid)
        if descriptor.number == place.fd
    }
    replaced, inherited = counting | vast, {}
    for file in (file for file in files if file.id in replaced):
        was, key = file.eventfd, f"eventfd[{file.id}]"
        mode = os.EFD_SEMAPHORE * (file.id in counting) | was.flags & os.O_NONBLOCK
        inherited[key] = os.eventfd(0, mode | os.EFD_CLOEXEC)
        lifetime.callback(os.close, inherited[key])
        os.eventfd_write(inherited[key], was.counter)
        regular = Regular(id=file.id, flags=was.flags, position=0, owner=was.owner)
        regular.name = f"/{key}".encode()
        file.CopyFrom(File(kind=_REGULAR, id=file.id, regular=regular))
    for name in (name for name in reader.names() if name.startswith(TABLES)):
        table = Image.parse(reader.read_bytes(name), Descriptor)
        for descriptor in (each for each in table.entries if each.file in replaced):
            descriptor.kind = _REGULAR
        image.replace(name, bytes(table))
    return inherited
