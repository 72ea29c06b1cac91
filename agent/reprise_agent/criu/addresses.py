"""Moving an image's sockets off addresses that the new node lacks, or has in use."""

import ipaddress
import socket
import struct
from collections.abc import Callable, Sequence

from google.protobuf.internal.containers import RepeatedScalarFieldContainer

from reprise_agent.criu.connections import LISTENING, tcp_connections
from reprise_agent.linux.network import Address, End, address
from reprise_proto.v1.criu_pb2 import File, Inet

LOOPBACK = ipaddress.IPv4Address("127.0.0.1")


def readdress(
    files: Sequence[File],
    is_local: Callable[[Address], bool],
    in_use: set[tuple[End, End]],
    spare: ipaddress.IPv4Address,
) -> None:
    """`spare` is a loopback address that nothing else uses. Ports never change."""
    connections = tcp_connections(files)
    for (own, peer), inet in connections.items():
        usable = (peer, own) in connections and is_local(own[0]) and is_local(peer[0])
        if not usable or {(own, peer), (peer, own)} & in_use:
            _set(inet.source, spare)
            _set(inet.target, spare)
            inet.ClearField("interface")
            inet.ClearField("v6_only")
    for inet in (file.inet for file in files if file.inet.protocol == socket.IPPROTO_UDP):
        to_own_node = inet.target_port and inet.source == inet.target
        if to_own_node and not is_local(address(inet.target)):
            _set(inet.source, LOOPBACK)
            _set(inet.target, LOOPBACK)
            inet.ClearField("v6_only")
    for inet in (file.inet for file in files if file.inet.source_port):
        if not is_local(address(inet.source)):
            inet.source[:] = [0] * len(inet.source)
            inet.ClearField("interface")


def listeners(files: Sequence[File]) -> list[Inet]:
    sockets = (file.inet for file in files if file.inet.protocol == socket.IPPROTO_TCP)
    return [inet for inet in sockets if inet.state == LISTENING]


def _set(words: "RepeatedScalarFieldContainer[int]", new: ipaddress.IPv4Address) -> None:
    packed = new.packed if len(words) == 1 else bytes(10) + b"\xff\xff" + new.packed
    words[:] = struct.unpack(f"={len(words)}I", packed)
