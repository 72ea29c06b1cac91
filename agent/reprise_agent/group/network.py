"""Where one part of a job lives: its network, its host name, and its peers' names."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from reprise_agent.group import launcher
from reprise_agent.job import Job
from reprise_agent.linux.entry import SHARED_NAMESPACES, Entry, check_owned
from reprise_core.linux import processes
from reprise_core.linux.native import NATIVE, STATUS_FD
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError

Names = Sequence[Sequence[str]]
"""Each part's host names."""

_START_SECONDS = 60


class Namespaces(Protocol):
    """What a group asks of the place where a part runs. The caller closes the descriptors."""

    def host_names(self) -> list[str]:
        """Those that this part keeps if it begins here."""

    def open_network(self) -> int:
        """The namespace in which the part gets its address."""

    def join_peers(
        self, network: int, names: Names, descriptors: Mapping[str, int], undo: ExitStack
    ) -> Sequence[int]:
        """Makes the names resolve. Returns the namespaces that the shim is not in."""


@dataclass(frozen=True)
class JobNetwork:
    network: int
    apart: Sequence[int]
    """The namespaces that the job does not share with its shim."""
    has_addresses: bool
    """It has those that the job had, so no socket needs another."""

    def enter(self, entry: Entry) -> None:
        """After the shim's own namespaces."""
        if self.apart:
            entry.join_opened(self.apart)


def start(job: Job, network: JobNetwork, descriptors: Mapping[str, int]) -> Process:
    """Returns init."""
    fds = [descriptors[name] for name in ("order", *map(str, range(STATUS_FD + 1)))]
    command = [sys.executable, "-I", "-S", launcher.__file__, str(NATIVE), *map(str, fds)]
    with Entry(job.user) as entry:
        entry.join_cgroups(job.shim)
        entry.copy_limits(job.shim)
        entry.join_namespaces(job.shim, SHARED_NAMESPACES)
        network.enter(entry)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = entry.spawn(command, {}, fds, **pipes)
    try:
        inner, complaint = process.communicate(timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        raise RepriseError(f"the job did not start within {_START_SECONDS} s.") from None
    if process.returncode or not inner:
        raise RepriseError(f"cannot start the job: {complaint.decode(errors='replace').strip()}.")
    pid = processes.outer_pid(int(inner), job.shim.pid)
    if (init := Process.find(pid)) is None:
        return Process(pid, 0)  # It has ended already, and the shim has its status.
    if processes.status(init.pid):
        check_owned(init, job.user)
    return init
