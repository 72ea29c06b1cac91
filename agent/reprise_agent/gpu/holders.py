"""What /proc says about a job's hold on NVIDIA devices. It never disturbs a process."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reprise_core.linux import maps, processes
from reprise_core.linux.processes import GONE

_DEVICES = "/dev/nvidia"
_UNIFIED_MEMORY = "/dev/nvidia-uvm"
_GATE = b"/memfd:reprise-nccl"
_LIBRARY = re.compile(rb"/libcuda\.so\.([0-9]{3,}\.[0-9.]+)")
_NCCL_SOCKET = re.compile(rb"^\w+:(?: +\w+){5} +([0-9]+) .*/nccl-socket-", re.MULTILINE)
"""The table has every user's sockets, whose names may hold line breaks."""


@dataclass(frozen=True)
class Holder:
    """A process that has an NVIDIA device open or mapped. It need not be a CUDA process."""

    pid: int
    inner_pid: int
    name: str
    started: int
    stopped: bool
    stack: int
    """The address of its stack, which a fork keeps and an exec draws afresh."""
    resident_bytes: int
    """Its own memory, with the shared memory that CUDA's pinned buffers are."""
    descriptors: Mapping[int, str]
    mapped_bytes: Mapping[str, int]
    ranges: Sequence[tuple[int, int]]
    """Where the devices are mapped."""
    unified_apart: int
    """Bytes of /dev/nvidia-uvm that do not lie beside a context's other mappings."""
    loaded_cuda: bool
    library_version: str
    """Of its libcuda, if the file's name tells."""
    shares_with_nccl: bool
    gate: int
    """The address of the table of NCCL's gate, or 0."""

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"

    @property
    def alive(self) -> bool:
        return processes.Process(self.pid, self.started).alive()

    @property
    def unified_bytes(self) -> int:
        """Every CUDA context maps a little of this, and managed memory is all of this kind."""
        return self.mapped_bytes.get(_UNIFIED_MEMORY, 0)

    def maps_gpu(self, minor: int) -> bool:
        """CUDA opens every GPU that it can, but maps only those on which it has a context."""
        return f"{_DEVICES}{minor}" in self.mapped_bytes


def find_holders(pids: Iterable[int]) -> list[Holder]:
    holders = []
    for pid in pids:
        # A process that hides its descriptors is left to CRIU, which refuses any GPU among them.
        with contextlib.suppress(*GONE, PermissionError):
            if holder := _inspect(pid):
                holders.append(holder)
    return holders


def with_cuda_loaded(holders: Iterable[Holder]) -> list[Holder]:
    return [holder for holder in holders if holder.loaded_cuda]


def library_version(regions: Iterable[maps.Region]) -> str:
    found = (_LIBRARY.search(region.path) for region in regions)
    return next((name[1].decode() for name in found if name), "")


def runs_nccl(holder: Holder) -> bool:
    """Whether it has a live communicator. Having loaded the library, as PyTorch does, is fine."""
    if holder.shares_with_nccl:
        return True
    try:
        table = Path(f"/proc/{holder.pid}/net/unix").read_bytes()
        proxies = {f"socket:[{inode.decode()}]" for inode in _NCCL_SOCKET.findall(table)}
        return bool(proxies) and not proxies.isdisjoint(processes.descriptors(holder.pid).values())
    except GONE:
        return False


def _inspect(pid: int) -> Holder | None:
    links = processes.descriptors(pid)
    descriptors = {fd: link for fd, link in links.items() if link.startswith(_DEVICES)}
    regions = maps.regions(pid, only_if=b"" if descriptors else _DEVICES.encode())
    mapped: Counter[str] = Counter()
    ranges: list[tuple[int, int]] = []
    apart = 0
    for region in regions:
        if region.path.startswith(_DEVICES.encode()):
            path, size = (
                os.fsdecode(region.path.removesuffix(maps.DELETED)),
                region.end - region.start,
            )
            mapped[path] += size
            if path == _UNIFIED_MEMORY and not (ranges and ranges[-1][1] == region.start):
                apart += size
            ranges.append((region.start, region.end))
    if not descriptors and not mapped:
        return None
    status, stat = processes.status(pid), processes.stat(pid)
    if not (status and stat):
        return None
    return Holder(
        pid=pid,
        inner_pid=int(status["NSpid"][-1]),
        name=" ".join(status["Name"]),
        started=stat.started,
        stopped=stat.state == "T",
        stack=stat.stack,
        resident_bytes=sum(int(status.get(key, "0")[0]) * 1024 for key in ("RssAnon", "RssShmem")),
        descriptors=descriptors,
        mapped_bytes=dict(mapped),
        ranges=ranges,
        unified_apart=apart,
        library_version=library_version(regions),
        gate=next((region.start for region in regions if region.path.startswith(_GATE)), 0),
        loaded_cuda=any(b"/libcuda.so" in region.path for region in regions),
        shares_with_nccl=any(region.path.startswith(b"/dev/shm/nccl-") for region in regions),
    )
