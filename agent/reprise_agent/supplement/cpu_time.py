"""The CPU time that each process has used, for native/undo/cpu_time.c to add after a restore."""

import contextlib
import os
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from reprise_core.linux import maps, processes
from reprise_core.linux.native import LIBRARY_FD
from reprise_proto.v1.supplement_pb2 import Supplement

_MARK = b"reprise-cpu-time"
_RECORD = struct.Struct("6q")
_TICK = 10**9 // os.sysconf("SC_CLK_TCK")
_TICKS = slice(11, 15)
"""In /proc/PID/stat, after the name: its own and its children's, in user mode and the kernel."""


def capture(pids: list[int]) -> Iterator[Supplement.Write]:
    """Of those that have the undo log's library."""
    with contextlib.suppress(FileNotFoundError):
        library = os.stat(f"/proc/{pids[0]}/fd/{LIBRARY_FD}").st_ino
        for pid in pids[1:]:
            with contextlib.suppress(OSError):
                yield from _of(pid, library)


def restore(writes: Sequence[Supplement.Write], outer: Mapping[int, int]) -> None:
    for write in writes:
        with open(f"/proc/{outer[write.pid]}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), write.data, write.address)


def _of(pid: int, library: int) -> Iterator[Supplement.Write]:
    for region in maps.regions_of_file(pid, library):
        if not region.writable:
            continue
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            data = os.pread(memory.fileno(), region.end - region.start, region.start)
        if (at := data.find(_MARK) + len(_MARK)) >= len(_MARK):
            inner, (owner, *before) = processes.inner_pid(pid), _RECORD.unpack_from(data, at)
            used = (
                new + old * (owner == inner) for new, old in zip(_used(pid), before, strict=True)
            )
            yield Supplement.Write(
                pid=inner, address=region.start + at, data=_RECORD.pack(inner, *used)
            )


def _used(pid: int) -> list[int]:
    """Ticks are rounded up, so that no time runs backwards."""
    ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[_TICKS]
    return [time.clock_gettime_ns(~pid << 3 | 2), *(_TICK * (int(count) + 1) for count in ticks)]
