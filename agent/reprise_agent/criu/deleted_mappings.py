"""The files behind mappings that have no path, for a CRIU without root.

Semaphores and shared tensors are such files. Only root may open them through the mapping. So the
file is sought under another name, and among the job's descriptors. If the job has neither, its
mappings are all that it will ever see of the file, and a copy of those will do.
"""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator

from reprise_core.linux import maps, processes

ANONYMOUS = (b"/SYSV", b"/dev/zero ", b"/memfd:", b"/anon_hugepage")
"""CRIU reads these through the process's memory itself."""
_BLOCK = 1 << 20

Identity = tuple[int, int]


class DeletedMappings:
    def __init__(self, pids: list[int], lifetime: contextlib.ExitStack) -> None:
        """`pids` are frozen."""
        self._pids = pids
        self._lifetime = lifetime
        self._files: dict[Identity, int | None] = {}
        self._by_place: dict[tuple[int, int], Identity] = {}
        self._users: dict[Identity, list[tuple[int, maps.Region]]] = defaultdict(list)
        for pid in pids:
            inner = processes.inner_pid(pid)
            for region in maps.regions(pid, only_if=maps.DELETED):
                if region.path.endswith(maps.DELETED):
                    self._by_place[inner, region.start] = region.device, region.inode
                    self._users[region.device, region.inode].append((pid, region))

    def file_of(self, inner_pid: int, start: int) -> int | None:
        """The same for all mappings of one file, so that they are shared after a restore too."""
        if (identity := self._by_place.get((inner_pid, start))) is None:
            return None
        if identity not in self._files:
            self._files[identity] = self._opened(identity) or self._copied(identity)
        return self._files[identity]

    def _opened(self, identity: Identity) -> int | None:
        for path in self._other_ways(*self._users[identity][0]):
            with contextlib.suppress(OSError):
                if ((status := os.stat(path)).st_dev, status.st_ino) == identity:
                    self._lifetime.callback(os.close, fd := os.open(path, os.O_RDONLY))
                    return fd
        return None

    def _other_ways(self, pid: int, region: maps.Region) -> Iterator[bytes]:
        if region.path.startswith(b"/SYSV"):
            return
        yield b"/proc/%d/exe" % pid
        for holder in self._pids:
            for fd, name in processes.descriptors(holder).items():
                if os.fsencode(name) == region.path:
                    yield b"/proc/%d/fd/%d" % (holder, fd)
        with contextlib.suppress(OSError), os.scandir(_folder(pid, region)) as entries:
            yield from [entry.path for entry in entries if entry.inode() == region.inode]

    def _copied(self, identity: Identity) -> int | None:
        """Not from a private mapping, which need not show what the file holds."""
        users = self._users[identity]
        if users[0][1].path.startswith(ANONYMOUS) or not all(r.shared for _, r in users):
            return None
        folder = _folder(*users[0])
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        with contextlib.suppress(OSError):
            copy = self._lifetime.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()  # noqa: SIM115
            by_span = {(r.offset, r.end - r.start): (pid, r) for pid, r in users}
            for pid, region in by_span.values():
                _copy(pid, region, copy)
            return copy
        return None


def _folder(pid: int, region: maps.Region) -> bytes:
    return b"/proc/%d/root%s" % (pid, os.path.dirname(region.path))


def _copy(pid: int, region: maps.Region, into: int) -> None:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for at in range(region.start, region.end, _BLOCK):
            try:
                block = os.pread(memory.fileno(), min(_BLOCK, region.end - at), at)
            except OSError:  # The mapping goes on past the end of the file.
                return
            os.pwrite(into, block, region.offset + at - region.start)
