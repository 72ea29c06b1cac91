"""Recording what a checkpoint takes for granted about its node."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from reprise_agent.fit import cpu
from reprise_agent.fit.identity import identify, opened
from reprise_agent.linux.credentials import User, acting_as
from reprise_proto.v1.node_pb2 import Fingerprint, MappedFile

# In /proc/PID/maps: the addresses, the rights and the path.
_FILE_MAPPING = re.compile(rb"^(\S+) (\S{4}) \S+ \S+ \d+ +(/.*)", re.MULTILINE)


def node_fingerprint(criu_version: tuple[int, ...]) -> Fingerprint:
    """Everything but `mapped_files`."""
    system, processor = os.uname(), cpu.first_processor()
    features = cpu.usable_features(processor)
    return Fingerprint(
        host=system.nodename,
        architecture=system.machine,
        cpu_model=processor.get("model name", ""),
        cpu_features=features,
        xsave_bytes=cpu.xsave_size() if "xsave" in features else 0,
        page_bytes=mmap.PAGESIZE,
        kernel=system.release,
        criu_version=criu_version,
    )


def mapped_files(pids: Sequence[int], owner: User) -> list[MappedFile]:
    """The files that these frozen processes have mapped privately, in the order of their paths.

    Left out are deleted files, which CRIU puts in the image, and files that the job writes
    through a shared mapping, which are expected to change. So is whatever `owner` cannot read.
    """
    readers: dict[int, list[bytes]] = {}
    seen: set[bytes] = set()
    written: set[bytes] = set()
    for pid in pids:
        for rights, path in _mappings(pid):
            if rights.endswith(b"s"):
                if b"w" in rights:
                    written.add(path)
            elif path not in seen:
                seen.add(path)
                readers.setdefault(pid, []).append(path)

    files = []
    for pid, paths in readers.items():
        # The job may have mounts of its own, so its paths mean something only below its root.
        with opened(b"/proc/%d/root" % pid, os.O_PATH) as root, acting_as(owner):
            for path in set(paths) - written:
                with suppress(OSError):  # No reason to lose a checkpoint: CRIU checks it too.
                    files.append(identify(root, path))
    return sorted(files, key=lambda file: file.path)


def _mappings(pid: int) -> Iterator[tuple[bytes, bytes]]:
    with open(f"/proc/{pid}/maps", "rb") as file:
        listing = file.read()
    for addresses, rights, path in _FILE_MAPPING.findall(listing):
        if not path.endswith(b" (deleted)"):
            yield rights, _exact_path(pid, addresses) if rb"\012" in path else path


def _exact_path(pid: int, addresses: bytes) -> bytes:
    r"""The listing writes a newline as \012, and those four characters as \012 too."""
    start, end = (int(address, 16) for address in addresses.split(b"-"))
    return os.readlink(b"/proc/%d/map_files/%x-%x" % (pid, start, end))
