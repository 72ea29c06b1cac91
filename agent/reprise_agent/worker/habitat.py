"""The namespaces in which one part of a job lives: its network, its host name, and its peers'."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from reprise_agent.group import addresses, launcher, wiring
from reprise_agent.group.board import Board
from reprise_agent.group.outlet import close_outlet, find_outlet, open_outlet
from reprise_agent.linux import namespaces, processes
from reprise_agent.linux.entry import SHARED_NAMESPACES, Entry, check_owned
from reprise_agent.linux.native import CONTROL_FD, NATIVE, STATUS_FD
from reprise_agent.linux.processes import Process
from reprise_agent.worker.task import Task
from reprise_proto.errors import RepriseError
from reprise_proto.v1.group_pb2 import GroupNote

_NAME_CACHE = "/var/run/nscd/socket"
"""nscd would answer from the node's own /etc/hosts."""
_START_SECONDS = 60


@dataclass(frozen=True)
class Habitat:
    network: int
    host_name: int
    mounts: int

    def enter(self, entry: Entry) -> None:
        """After the shim's own namespaces."""
        entry.join_opened([self.network, self.host_name, self.mounts])


@contextlib.contextmanager
def made(
    task: Task, board: Board, places: Sequence[GroupNote], names: Sequence[Sequence[str]]
) -> Iterator[Habitat]:
    """With its link cut. It lasts while a process is in it, and the shim is there."""
    command = find_outlet(task.toolkit.criu)
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as undo:

        def kept(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        node, mounts = (kept(namespaces.opened(task.shim.pid, kind)) for kind in ("net", "mnt"))
        habitat = Habitat(
            kept(namespaces.new_network()),
            kept(namespaces.new_host_name(names[board.index][0])),
            kept(namespaces.new_mounts(mounts, _covers(task, names))),
        )
        undo.callback(wiring.unwire, habitat.network)
        site = task.order.group
        tap = kept(wiring.wire(node, habitat.network, board.index, places, site, board.secret))
        with Entry(task.user) as entry:
            entry.join_cgroups(task.shim)
            lifeline = task.descriptors[str(CONTROL_FD)]
            undo.callback(close_outlet, open_outlet(command, entry, tap, lifeline))
        _names_file(task).write_text(" ".join(names[board.index]))
        yield habitat
        undo.pop_all()


def own_names(task: Task) -> list[str]:
    return _names_file(task).read_text().split()


def start(task: Task, habitat: Habitat) -> Process:
    """Returns init."""
    fds = [task.descriptors[name] for name in ("order", *map(str, range(STATUS_FD + 1)))]
    command = [sys.executable, "-I", "-S", launcher.__file__, str(NATIVE), *map(str, fds)]
    with Entry(task.user) as entry:
        entry.join_cgroups(task.shim)
        entry.copy_limits(task.shim)
        entry.join_namespaces(task.shim, SHARED_NAMESPACES)
        habitat.enter(entry)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = entry.spawn(command, {}, fds, **pipes)
    try:
        pid, complaint = process.communicate(timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        raise RepriseError(f"the job did not start within {_START_SECONDS} s.") from None
    if process.returncode:
        raise RepriseError(f"cannot start the job: {complaint.decode(errors='replace').strip()}.")
    if (init := Process.find(int(pid))) is None:
        return Process(int(pid), 0)  # It has ended already, and the shim has its status.
    if processes.status(init.pid):
        check_owned(init, task.user)
    return init


def _covers(task: Task, names: Sequence[Sequence[str]]) -> dict[str, Path]:
    edits = {
        "/etc/hosts": lambda text: addresses.hosts_file(names, text),
        "/etc/resolv.conf": addresses.resolver_file,
    }
    covers = {_NAME_CACHE: Path(os.devnull)} if os.path.exists(_NAME_CACHE) else {}
    for target, edit in edits.items():
        if os.path.exists(target):
            covers[target] = task.journal.folder / os.path.basename(target)
            covers[target].write_text(edit(Path(target).read_text("latin-1")), "latin-1")
            covers[target].chmod(0o644)
    return covers


def _names_file(task: Task) -> Path:
    return task.journal.folder / "names"
