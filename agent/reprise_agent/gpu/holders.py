"""What /proc says about a job's hold on NVIDIA devices. It never disturbs a process."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from reprise_agent.linux import processes
from reprise_agent.linux.processes import GONE

_DEVICES = "/dev/nvidia"
_UNIFIED_MEMORY = "/dev/nvidia-uvm"
_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) [^/\n]*(/dev/nvidia\S*)", re.M)

# Columns of /proc/PID/stat, counted from the one after the name.
_STATE, _FLAGS, _STARTED, _STACK = 0, 6, 19, 25
_PF_EXITING = 4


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


def is_ending(pid: int) -> bool:
    """Or has ended. Giving back its memory can take a process seconds after its last answer."""
    try:
        return bool(int(_stat(pid)[_FLAGS]) & _PF_EXITING)
    except GONE:
        return True


def runs_nccl(holder: Holder) -> bool:
    """Whether it has a live communicator. Having loaded the library, as PyTorch does, is fine."""
    if holder.shares_with_nccl:
        return True
    try:
        table = Path(f"/proc/{holder.pid}/net/unix").read_bytes().splitlines()
        proxies = {f"socket:[{int(row.split()[6])}]" for row in table if b"/nccl-socket-" in row}
        return bool(proxies) and not proxies.isdisjoint(_links(holder.pid).values())
    except GONE:
        return False


def _inspect(pid: int) -> Holder | None:
    descriptors = {fd: link for fd, link in _links(pid).items() if link.startswith(_DEVICES)}
    maps = Path(f"/proc/{pid}/maps").read_bytes()
    mapped: dict[str, int] = {}
    if _DEVICES.encode() in maps:
        for start, end, raw_path in _MAPPING.findall(maps):
            path = os.fsdecode(raw_path)
            mapped[path] = mapped.get(path, 0) + int(end, 16) - int(start, 16)
    if not descriptors and not mapped:
        return None
    status = processes.status(pid)
    stat = _stat(pid)  # Raises if the status was empty because the process is gone.
    return Holder(
        pid=pid,
        inner_pid=int(status["NSpid"][-1]),
        name=" ".join(status["Name"]),
        started=int(stat[_STARTED]),
        stopped=stat[_STATE] == b"T",
        stack=int(stat[_STACK]),
        anonymous_bytes=int(status.get("RssAnon", ["0"])[0]) * 1024,
        descriptors=descriptors,
        mapped_bytes=mapped,
        loaded_cuda=b"/libcuda.so" in maps,
        shares_with_nccl=b" /dev/shm/nccl-" in maps,
    )


def _links(pid: int) -> dict[int, str]:
    links = {}
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(*GONE):
            links[int(number)] = os.readlink(f"/proc/{pid}/fd/{number}")
    return links


def _stat(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
