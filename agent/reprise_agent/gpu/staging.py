"""The driver's own copy of GPU memory, in the RAM of each process.

With several processes, one that has left its GPU is stored while the others are still being copied.
CRIU brings the same pages later, and they are then known. At a restore each goes back to its GPU
while the next one's copy is still being read.
"""

import contextlib
import mmap
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from reprise_agent.gpu.addresses import Ranges, without
from reprise_agent.gpu.copying import on_gpu
from reprise_agent.gpu.holders import Holder
from reprise_agent.gpu.streams import Sink
from reprise_core.linux import maps, processes
from reprise_proto.errors import RepriseError

_LEAST = 8 << 20
_PIECE = 64 << 20
_LOOK_SECONDS = 0.05
_PAGE, _ENTRY = mmap.PAGESIZE, 8
_IN_USE = bytes(byte >= 0x40 for byte in range(256))
"""By the top byte of a page's entry: it is present, or swapped."""


@contextlib.contextmanager
def stored_early(holders: Sequence[Holder], sink: Sink) -> Iterator[Mapping[int, Ranges]]:
    """Wraps the driver's call. Afterwards the result has what it mapped, by the job's own pids."""
    before = {holder.pid: _anonymous(holder.pid) for holder in holders}
    over, staged = threading.Event(), dict[int, Ranges]()

    def store(holder: Holder) -> None:
        while on_gpu([holder.pid]):
            if over.wait(_LOOK_SECONDS):
                return
        # The store's error will be met again, and the process may end at any time.
        with (
            contextlib.suppress(OSError, RepriseError),
            open(f"/proc/{holder.pid}/mem", "rb") as memory,
        ):
            for start, size in _pieces(holder.pid, _grown(holder.pid, before[holder.pid])):
                if over.is_set() or not holder.alive:
                    return
                sink.store_ahead(memory.fileno(), start, size)

    with ThreadPoolExecutor(len(holders)) as pool:
        futures = [pool.submit(store, holder) for holder in holders]
        try:
            yield staged
        finally:
            over.set()
    for holder, future in zip(holders, futures, strict=True):
        future.result()
        staged[holder.inner_pid] = _grown(holder.pid, before[holder.pid])


def pages_in_use(pid: int, ranges: Ranges) -> int:
    """Even a read of a page that was never filled adds to them."""
    return sum(size for _, size in _pieces(pid, ranges)) // _PAGE


def _anonymous(pid: int) -> Ranges:
    with contextlib.suppress(*processes.GONE):
        return maps.anonymous(pid)
    return []


def _grown(pid: int, before: Ranges) -> Ranges:
    return [(a, b) for a, b in without(_anonymous(pid), before) if b - a >= _LEAST]


def _pieces(pid: int, ranges: Iterable[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """The start and size of each run of pages in use. Reading others would make them."""
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap:
        for start, end in ranges:
            for at in range(start, end, _PIECE):
                count = min(_PIECE, end - at) // _PAGE
                entries = os.pread(pagemap.fileno(), count * _ENTRY, at // _PAGE * _ENTRY)
                for run in re.finditer(rb"\x01+", entries[_ENTRY - 1 :: _ENTRY].translate(_IN_USE)):
                    yield at + run.start() * _PAGE, len(run[0]) * _PAGE
