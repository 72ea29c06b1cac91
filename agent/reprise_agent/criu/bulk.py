"""The bulk of a job's memory, which a restore puts in past CRIU's one thread.

Whole chunks are taken out of the image's page maps as they are served, so CRIU makes those mappings
empty. They are filled while its hook holds the job. Left to CRIU is what it or the kernel touches
before then, what cannot be written, and each mapping that a parent and its child both have, since
only CRIU can let them share its pages again.
"""

import bisect
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from reprise_agent.criu.images import TREE, Edited, Image
from reprise_agent.image.chunks import Chunk
from reprise_agent.image.reader import Reader
from reprise_proto.v1.criu_pb2 import Core, File, Memory, MemoryInode, Pages, Process

LEAST = 4 << 20
"""Of a process's pages, or a shared memory's. Fewer are not worth the look."""

_PAGE = mmap.PAGESIZE
_PLAIN, _HEAP, _SHARED, _PRIVATE, _SYSTEM_V, _MEMFD = 1, 1 << 5, 1 << 8, 1 << 9, 1 << 10, 1 << 14
_GROWS_DOWN, _HUGE = 0x100, 0x40000
_PRESENT = 4
_INODES = "memfd.img"


class Window(NamedTuple):
    """Addresses of a page map that can be written through a process, `shift` further on."""

    start: int
    end: int
    pid: int
    shift: int = 0


class Target(NamedTuple):
    pid: int
    address: int
    size: int


@dataclass(frozen=True)
class _Map:
    stream: str
    runs: list[Pages]
    windows: list[Window]


class Bulk:
    def __init__(self, reader: Reader, files: Sequence[File]) -> None:
        self._reader = reader
        self._files = files
        self._tree = {p.pid: p for p in Image.parse(reader.read_bytes(TREE), Process).entries}
        self._children: dict[int, list[int]] = defaultdict(list)
        for process in self._tree.values():
            self._children[process.parent].append(process.pid)
        self._areas = cache(self._read_areas)
        self._maps: list[_Map] = []
        self.size = 0
        """Of what was taken out, without its zeros."""

    def take_out(self, image: Edited) -> None:
        reader = self._reader
        if all(reader.size(name) < LEAST for name in reader.names() if name.startswith("pages-")):
            return
        shared = cache(self._shared_windows)
        for name in (name for name in reader.names() if name.startswith("pagemap-")):
            listed = Image.parse(reader.read_bytes(name), Pages)
            head, *runs = listed.entries
            stream, id_ = f"pages-{head.address}.img", int(name[:-4].rpartition("-")[2])
            if reader.size(stream) < LEAST or not all(run.flags & _PRESENT for run in runs):
                continue
            windows = shared()[id_] if "shmem" in name else self._private_windows(id_)
            self._maps.append(found := _Map(stream, runs, windows))
            kept, spans = bytearray(), []
            for chunk, own, targets in placed(reader.chunks(stream), runs, windows):
                if not targets:
                    kept += chunk.encode()
                    spans += own
                elif not chunk.is_zeros:
                    self.size += chunk.length
            image.replace(name, bytes(Image(listed.magic, [head, *_as_runs(spans, runs[0])])))
            image.replace_lazily(found.stream, partial(reader.read_listed, bytes(kept)))

    def pieces(self, pid: int = 0) -> Iterator[tuple[Chunk, list[Target]]]:
        """What was taken out, of one process or all. A fresh mapping has its zeros already."""
        for each in (m for m in self._maps if m.windows and pid in (0, m.windows[0].pid)):
            chunks = self._reader.chunks(each.stream)
            for chunk, _, targets in placed(chunks, each.runs, each.windows):
                if targets and not chunk.is_zeros:
                    yield chunk, targets

    def _read_areas(self, pid: int) -> Sequence[Memory.Area]:
        if not self._reader.has(name := f"mm-{pid}.img"):  # It is a zombie, or init's parent.
            return []
        return Image.parse(self._reader.read_bytes(name), Memory, most=1).entries[0].areas

    def _private_windows(self, pid: int) -> list[Window]:
        own = self._tree[pid]
        kin = [own.parent, *self._children[pid]]
        inherited = {(area.start, area.end) for other in kin for area in self._areas(other)}
        cores = (self._reader.read_bytes(f"core-{thread}.img") for thread in own.threads)
        rseqs = (Image.parse(core, Core, most=1).entries[0].thread.rseq.address for core in cores)
        touched = sorted({address - address % _PAGE for address in rseqs})
        windows: list[Window] = []
        for area in self._areas(pid):
            is_plain = area.status & ~_HEAP == _PLAIN | _PRIVATE and _is_writable(area)
            if is_plain and (area.start, area.end) not in inherited:
                first, last = (bisect.bisect_left(touched, at) for at in (area.start, area.end))
                starts = [area.start, *(page + _PAGE for page in touched[first:last])]
                windows += map(partial(Window, pid=pid), starts, [*touched[first:last], area.end])
        return windows

    def _shared_windows(self) -> dict[int, list[Window]]:
        """Of each shared memory, the largest mapping that may be written."""
        listed = self._reader.read_bytes(_INODES) if self._reader.has(_INODES) else b""
        inodes = {each.id: each.shared_memory for each in Image.parse(listed, MemoryInode).entries}
        of_file = {
            f.id: inodes.get(f.memory.inode, -1) for f in self._files if f.HasField("memory")
        }
        found: dict[int, list[Window]] = defaultdict(list)
        for process in self._tree.values():
            for area in self._areas(process.pid):
                is_shared = area.flags & mmap.MAP_SHARED and _is_writable(area)
                if is_shared and area.status & (_SHARED | _SYSTEM_V | _MEMFD):
                    id_ = of_file.get(area.file, -1) if area.status & _MEMFD else area.file
                    end = area.offset + area.end - area.start
                    window = Window(area.offset, end, process.pid, area.start - area.offset)
                    found[id_] = [max([window, *found[id_]], key=lambda w: w.end - w.start)]
        return found


def placed(
    chunks: Iterable[Chunk], runs: Sequence[Pages], windows: Sequence[Window]
) -> Iterator[tuple[Chunk, list[tuple[int, int]], list[Target]]]:
    """Each chunk, the addresses and sizes that it covers, and its targets if it is taken out."""
    starts = [window.start for window in windows]
    pending = ((run.address, _PAGE * (run.count or run.short_count)) for run in runs)
    address = left = 0
    for chunk in chunks:
        spans, wanted = [], chunk.length
        while wanted:
            address, left = (address, left) if left else next(pending)
            spans.append((address, size := min(left, wanted)))
            address, left, wanted = address + size, left - size, wanted - size
        targets: list[Target] = []
        for start, size in spans:
            window = windows[bisect.bisect(starts, start) - 1] if windows else None
            if (
                not window
                or (start | size) % _PAGE
                or not window.start <= start <= window.end - size
            ):
                targets = []
                break
            targets.append(Target(window.pid, start + window.shift, size))
        yield chunk, spans, targets


def _as_runs(spans: Iterable[tuple[int, int]], like: Pages) -> list[Pages]:
    """A run of CRIU's may cross from one mapping into the next."""
    merged: list[list[int]] = []
    for start, size in spans:
        if (
            merged
            and sum(merged[-1]) == start
            and not (merged[-1][1] >= 1 << 30 and start % _PAGE == 0)
        ):
            merged[-1][1] += size
        else:
            merged.append([start, size])
    runs = [Pages(address=at, short_count=size // _PAGE, flags=_PRESENT) for at, size in merged]
    for run in runs if like.HasField("count") else ():
        run.count = run.short_count
    return runs


def _is_writable(area: Memory.Area) -> bool:
    return bool(area.rights & mmap.PROT_WRITE) and not area.flags & (_GROWS_DOWN | _HUGE)
