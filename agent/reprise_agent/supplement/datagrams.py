"""Unread datagrams. A restore sends each again, from its sender if that is the job's."""

import contextlib
import select
import socket
from collections.abc import Iterator, Mapping, Sequence

from reprise_agent.criu.addresses import LOOPBACK
from reprise_agent.linux import namespaces, network
from reprise_agent.linux.entry import namespace
from reprise_agent.linux.network import Address
from reprise_core.linux import processes
from reprise_proto.errors import Again
from reprise_proto.v1.supplement_pb2 import Supplement

_PEEK_OFFSET = (socket.SOL_SOCKET, 42)
_ANY_SOURCE = {socket.AF_INET: (socket.IPPROTO_IP, 19), socket.AF_INET6: (socket.IPPROTO_IPV6, 75)}
"""IP_TRANSPARENT, which is root's."""
_LONGEST = 1 << 16


def unread(end: socket.socket, pid: int) -> Iterator[Supplement.Datagram]:
    (events := select.poll()).register(end, select.POLLIN)
    happened = sum(mask for _, mask in events.poll(0))
    if not happened & select.POLLIN:
        return
    if happened & select.POLLERR:  # A look would take the error from the job.
        what = f"{processes.describe(pid)} has unread datagrams behind an unread error."
        raise Again(what, "It can be saved once it has read either.")
    own, before = network.local_addresses(pid), end.getsockopt(*_PEEK_OFFSET)
    end.setsockopt(*_PEEK_OFFSET, 0)
    try:
        with contextlib.suppress(BlockingIOError):
            while (found := end.recvfrom(_LONGEST, socket.MSG_PEEK | socket.MSG_DONTWAIT))[1]:
                host = network.parsed(found[1][0])
                from_node = host in own or host.is_loopback
                yield Supplement.Datagram(
                    data=found[0], host=str(host), port=found[1][1], from_node=from_node
                )
    finally:
        end.setsockopt(*_PEEK_OFFSET, before)


def deliver(
    waiting: Mapping[tuple[int, int], Sequence[Supplement.Datagram]], pids: list[int]
) -> None:
    """`waiting` has each receiver's by its pid and descriptor."""
    own = network.local_addresses(pids[0])
    with contextlib.ExitStack() as stack:
        senders = {}
        for place in network.held_sockets(pids).values():
            with network.borrowed(*place) as end:
                if end.type == socket.SOCK_DGRAM and end.family in _ANY_SOURCE:
                    senders[end.getsockname()[1]] = stack.enter_context(network.borrowed(*place))
        for place, datagrams in waiting.items():
            with network.borrowed(*place) as receiver:
                bound, port = network.parsed(receiver.getsockname()[0]), receiver.getsockname()[1]
            for datagram in datagrams:
                source = network.parsed(datagram.host)
                if datagram.from_node and not (source in own or source.is_loopback):
                    source = LOOPBACK
                target = _target(bound, source, datagram.from_node)
                if sender := datagram.from_node and senders.get(datagram.port):
                    _send(sender, datagram.data, target, port)
                else:
                    with _stranger(pids[0], source, datagram.port) as sender:
                        _send(sender, datagram.data, target, port)


def _target(bound: Address, source: Address, from_node: bool) -> Address:
    """A socket without an address sends from the one that it sends to."""
    if not bound.is_unspecified:
        return bound
    return source if from_node else LOOPBACK if source.version == 4 else network.parsed("::1")


def _send(sender: socket.socket, data: bytes, host: Address, port: int) -> None:
    mapped = sender.family == socket.AF_INET6 and host.version == 4
    sender.sendto(data, socket.MSG_DONTWAIT, (f"::ffff:{host}" if mapped else str(host), port))


def _stranger(pid: int, host: Address, port: int) -> socket.socket:
    """In the job's network, and with as much of that address as it may have."""
    family = socket.AF_INET if host.version == 4 else socket.AF_INET6
    if namespace(pid, "net") == namespace("self", "net"):
        made = socket.socket(family, socket.SOCK_DGRAM)
    else:
        with open(namespaces.opened(pid, "net")) as net:
            made = namespaces.inside(net.fileno(), lambda: socket.socket(family, socket.SOCK_DGRAM))
    made.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)
    with contextlib.suppress(OSError):
        made.setsockopt(*_ANY_SOURCE[family], 1)
    with contextlib.suppress(OSError):
        made.bind((str(host), port))
    return made
