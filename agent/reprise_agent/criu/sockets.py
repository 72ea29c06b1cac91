"""The job's sockets, at a checkpoint and at a restore."""

import contextlib
import ipaddress
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, MutableMapping

from reprise_agent.criu import addresses, connections
from reprise_agent.linux import network
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import privileged
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.criu_pb2 import File, Inet

# Without real root CRIU can read no connection, but may leave them all out.
_WITHOUT_TCP = ("--network-lock=skip", "--tcp-close")
ARGUMENTS = (_WITHOUT_TCP[0], "--tcp-established") if privileged() else _WITHOUT_TCP
IsPeer = Callable[[network.Address], bool]
"""Whether an address is that of another part of the job."""

_CUDA_LISTENER = b"\0cuda-uvmfd-"
_TIME_WAIT_SECONDS = 65
_UNACCEPTED = (connections.ANSWERED, connections.ESTABLISHED, connections.CLOSE_WAIT)


def dump_arguments(pids: list[int], *, with_tcp: bool = True) -> list[str]:
    """CRIU heeds the mark only on a Unix socket whose peer is outside the job."""
    marks = [f"--external=unix[{inode}]" for inode in network.held_sockets(pids)]
    return [*(ARGUMENTS if with_tcp else _WITHOUT_TCP), "--skip-in-flight", *marks]


def settle(
    init: Process, is_peer: IsPeer | None, files: list[File], images: MutableMapping[str, bytes]
) -> set[int]:
    """Returns the inodes of those that a restore must shut for writing."""
    connections.cut_unix(files)
    if not (is_peer or connections.tcp_connections(files)):
        return set()
    unowned = [found for found in network.tcp_sockets(init.pid) if not found.inode]
    for found in unowned:  # No image has it, but the other end's counts on it.
        if is_peer and is_peer(found.peer[0]) and (found.undelivered or found.state in _UNACCEPTED):
            raise connections.Unsettled(min(found.own[1], found.peer[1]))
    # A closed socket's last "byte" is its FIN.
    orphans = {(found.own, found.peer) for found in unowned if found.undelivered > 1}
    return connections.settle_tcp(files, images, orphans, is_peer or (lambda _: False))


def reset_when_closed(init: Process) -> None:
    """For a job that is about to be killed. Its inner connections would keep their ports for a
    minute, and a restore on this node would have to wait.
    """
    with contextlib.suppress(OSError):
        for _, pid, fd in network.inner_connections(init.tree()):
            with network.borrowed(pid, fd) as end:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def rehome(shim: Process, is_peer: IsPeer | None, files: list[File]) -> None:
    """Connections to other parts stay as they are: those have taken their addresses along."""
    files = [f for f in files if not (is_peer and _reaches(is_peer, f.inet))]
    if not any(file.inet.source_port for file in files):
        return
    local = network.local_addresses(shim.pid)

    def is_local(address: network.Address) -> bool:
        anywhere = address.is_unspecified or address.is_multicast
        return anywhere or address in local or (address.version == 4 and address.is_loopback)

    in_use = {(found.own, found.peer) for found in network.tcp_sockets(shim.pid)}
    spare = ipaddress.IPv4Address("127.1.0.1") + secrets.randbelow(1 << 23)
    addresses.readdress(files, is_local, in_use, spare)
    for listener in addresses.listeners(files):
        _await_port(shim, listener)


def rename_cuda_listeners(files: list[File]) -> None:
    """Each CUDA process has one, named by its PID namespace and pid. Another job can have both."""
    fresh = b"%s%s-" % (_CUDA_LISTENER, secrets.token_hex(8).encode())
    for unix in (file.unix for file in files if file.unix.name.startswith(_CUDA_LISTENER)):
        # An earlier restore's prefix is replaced, or the name would grow too long.
        unix.name = fresh + b"-".join(unix.name.split(b"-")[-2:])


def own_paths(user: User, files: list[File]) -> set[bytes]:
    """Returns the folders in which CRIU will bind. Of a path that was gone, it knows no owner."""
    bound = [file.unix for file in files if file.unix.HasField("rights")]
    for unix in (unix for unix in bound if unix.deleted):
        unix.rights.uid, unix.rights.gid, unix.rights.mode = user.uid, user.gid, 0o700
    named = (
        u.name.rstrip(b"\0") for u in bound if u.state != connections.ESTABLISHED and not u.deleted
    )
    return {os.path.dirname(name) for name in named if name.startswith(b"/")}


def _reaches(is_peer: IsPeer, inet: Inet) -> bool:
    return bool(inet.target_port) and is_peer(network.address(inet.target))


def _await_port(shim: Process, listener: Inet) -> None:
    """Connections that the job had closed on this node keep the port for a minute."""
    address, port = network.address(listener.source), listener.source_port
    deadline = time.monotonic() + _TIME_WAIT_SECONDS
    while True:
        rivals = [
            found
            for found in network.tcp_sockets(shim.pid)
            if found.own[1] == port
            and (address == found.own[0] or address.is_unspecified or found.own[0].is_unspecified)
        ]
        if any(rival.state == connections.LISTENING for rival in rivals):
            raise RepriseError(
                f"the job listens on TCP port {port}, which another program has here.",
                "End that program, or continue the job on another node.",
            )
        lingering = [rival for rival in rivals if not rival.inode]
        if not lingering or listener.options.reuse_address or time.monotonic() > deadline:
            return
        time.sleep(0.5)
