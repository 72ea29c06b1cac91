"""What /proc says about a job's hold on NVIDIA devices. It never disturbs a process."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from reprise_core.linux import maps, processes
from reprise_core.linux.processes import GONE

_DEVICES = "/dev/nvidia"
_UNIFIED_MEMORY = "/dev/nvidia-uvm"
_PF_EXITING = 4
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
    anonymous_bytes: int
    descriptors: Mapping[int, str]
    mapped_bytes: Mapping[str, int]
    loaded_cuda: bool
    shares_with_nccl: bool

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


def is_ending(pid: int) -> bool:
    """Or has ended. Giving back its memory can take a process seconds after its last answer."""
    stat = processes.stat(pid)
    return stat is None or bool(stat.flags & _PF_EXITING)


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
    for region in regions:
        if region.path.startswith(_DEVICES.encode()):
            mapped[os.fsdecode(region.path.removesuffix(maps.DELETED))] += region.end - region.start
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
        anonymous_bytes=int(status.get("RssAnon", ["0"])[0]) * 1024,
        descriptors=descriptors,
        mapped_bytes=dict(mapped),
        loaded_cuda=any(b"/libcuda.so" in region.path for region in regions),
        shares_with_nccl=any(region.path.startswith(b"/dev/shm/nccl-") for region in regions),
    )
