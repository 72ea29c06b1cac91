"""Where one part of a job lives: its network, its host name, and its peers' names.

A pod has namespaces of its own already, and a host name that its replacement gets too.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from reprise_agent.group import addresses, launcher, overlay
from reprise_agent.group.egress import close_egress, find_egress, open_egress
from reprise_agent.group.mailbox import Mailbox
from reprise_agent.linux import namespaces
from reprise_agent.linux.entry import SHARED_NAMESPACES, Entry, check_owned
from reprise_agent.worker.task import Task
from reprise_core.linux import processes
from reprise_core.linux.native import CONTROL_FD, NATIVE, STATUS_FD
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.group_pb2 import GroupNote

_NAME_CACHE = "/var/run/nscd/socket"
"""nscd would answer from the node's own /etc/hosts."""
_START_SECONDS = 60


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


def present_names(task: Task) -> list[str]:
    """Those that this part keeps if it begins here."""
    if not task.user.contained:
        return addresses.names_of(os.uname().nodename, task.run.request.group.alias)
    with open(namespaces.opened(task.shim.pid, "uts")) as namespace:
        host = namespaces.inside(namespace.fileno(), socket.gethostname)
    hosts = _pods_hosts(task).read_text("latin-1")
    return addresses.names_of(host, *addresses.qualified(host, hosts))


@contextlib.contextmanager
def made(
    task: Task, mailbox: Mailbox, places: Sequence[GroupNote], names: Sequence[Sequence[str]]
) -> Iterator[JobNetwork]:
    """With its link cut. It lasts while a process is in it, and the shim is there."""
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as undo:

        def kept(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        node = kept(namespaces.opened(task.shim.pid, "net"))
        network = node if task.user.contained else kept(namespaces.new_network())
        overlay.unwire(network)  # A pod's outlasts its containers.
        undo.callback(overlay.unwire, network)
        overlay.wire(node, network, mailbox.index, places, task.order.group, mailbox.secret)
        if task.user.contained:
            hosts, apart = _pods_hosts(task), []
            hosts.write_text(addresses.hosts_file(names, hosts.read_text("latin-1")), "latin-1")
        else:
            undo.callback(
                close_egress, _egress(task, kept(overlay.add_tap(network, mailbox.index)))
            )
            mounts = kept(namespaces.opened(task.shim.pid, "mnt"))
            apart = [network, kept(namespaces.new_host_name(names[mailbox.index][0]))]
            apart.append(kept(namespaces.new_mounts(mounts, _covers(task, names))))
        _names_file(task).write_text(" ".join(names[mailbox.index]))
        yield JobNetwork(network, apart, has_addresses=bool(apart))
        undo.pop_all()


def own_names(task: Task) -> list[str]:
    return _names_file(task).read_text().split()


def start(task: Task, job_network: JobNetwork) -> Process:
    """Returns init."""
    fds = [task.descriptors[name] for name in ("order", *map(str, range(STATUS_FD + 1)))]
    command = [sys.executable, "-I", "-S", launcher.__file__, str(NATIVE), *map(str, fds)]
    with Entry(task.user) as entry:
        entry.join_cgroups(task.shim)
        entry.copy_limits(task.shim)
        entry.join_namespaces(task.shim, SHARED_NAMESPACES)
        job_network.enter(entry)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = entry.spawn(command, {}, fds, **pipes)
    try:
        inner, complaint = process.communicate(timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        raise RepriseError(f"the job did not start within {_START_SECONDS} s.") from None
    if process.returncode:
        raise RepriseError(f"cannot start the job: {complaint.decode(errors='replace').strip()}.")
    pid = processes.outer_pid(int(inner), task.shim.pid)
    if (init := Process.find(pid)) is None:
        return Process(pid, 0)  # It has ended already, and the shim has its status.
    if processes.status(init.pid):
        check_owned(init, task.user)
    return init


def _egress(task: Task, tap: int) -> "subprocess.Popen[bytes]":
    with Entry(task.user) as entry:
        entry.join_cgroups(task.shim)
        lifeline = task.descriptors[str(CONTROL_FD)]
        return open_egress(find_egress(task.toolkit.criu), entry, tap, lifeline)


def _pods_hosts(task: Task) -> Path:
    """The kubelet's own file, which the pod sees as /etc/hosts."""
    return Path(task.order.group.pods_folder, task.run.container.pod_uid, "etc-hosts")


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
