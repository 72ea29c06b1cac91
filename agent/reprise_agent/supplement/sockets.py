"""What CRIU drops of an IP socket: most options, its multicast groups, and unread datagrams."""

import contextlib
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from reprise_agent.linux import network
from reprise_agent.supplement import datagrams
from reprise_core.linux import processes, syscalls
from reprise_proto.v1.criu_pb2 import File
from reprise_proto.v1.supplement_pb2 import Supplement

Option = tuple[int, int]

# By their numbers, since Python has names for only some. Those that only tune speed are left out.
_OPTIONS: list[Option] = [
    # TIMESTAMP, TIMESTAMPNS, TIMESTAMPING, RXQ_OVFL, PEEK_OFF, ZEROCOPY
    *((socket.SOL_SOCKET, name) for name in (29, 35, 37, 40, 42, 60)),
    # RECVOPTS, MTU_DISCOVER, RECVERR, RECVTTL, RECVTOS, RECVORIGDSTADDR, BIND_ADDRESS_NO_PORT,
    # and MULTICAST_TTL, _LOOP and _ALL
    *((socket.IPPROTO_IP, name) for name in (6, 10, 11, 12, 13, 20, 24, 33, 34, 49)),
    # UNICAST_HOPS, MULTICAST_HOPS and _LOOP, MTU_DISCOVER, RECVERR, RECVHOPLIMIT, DONTFRAG,
    # RECVTCLASS, TCLASS
    *((socket.IPPROTO_IPV6, name) for name in (16, 18, 19, 23, 25, 51, 62, 66, 67)),
    # SYNCNT, DEFER_ACCEPT, USER_TIMEOUT, NOTSENT_LOWAT, INQ
    *((socket.IPPROTO_TCP, name) for name in (7, 9, 18, 25, 36)),
    # SEGMENT, GRO
    *((socket.IPPROTO_UDP, name) for name in (103, 104)),
]
_JOIN_GROUP, _GROUP_FILTER = 42, 48


def capture(pids: list[int], files: list[File], shut: set[int]) -> Iterator[Supplement.Socket]:
    inodes = [file.inet.inode for file in files if file.HasField("inet")]
    held = network.held_sockets(pids) if inodes else {}
    groups = network.multicast_groups(pids[0]) if inodes else []
    for inode in (inode for inode in inodes if inode in held):
        pid, fd = held[inode]
        saved = Supplement.Socket(shut_for_writing=inode in shut)
        with network.borrowed(pid, fd) as end:
            defaults = _defaults(end.family, end.type)
            for (level, name), value in _options(end).items():
                if value != defaults.get((level, name), value):
                    saved.options.add(level=level, name=name, value=value)
            if end.type == socket.SOCK_DGRAM:
                saved.unread.extend(datagrams.unread(end, pid))
                for group, index, device in groups:
                    question = _group_request(group, index) + bytes(8)
                    if syscalls.has_socket_option(
                        end.fileno(), _level(group), _GROUP_FILTER, question
                    ):
                        saved.memberships.add(group=str(group), device=device)
        if saved.ByteSize():
            saved.place.pid, saved.place.fd = processes.inner_pid(pid), fd
            yield saved


def restore(saved: Sequence[Supplement.Socket], outer: Mapping[int, int]) -> None:
    """While CRIU holds the job, when all its sockets exist."""
    for each in saved:
        with network.borrowed(pid := outer[each.place.pid], each.place.fd) as end:
            for option in each.options:
                end.setsockopt(option.level, option.name, option.value)
            for membership in each.memberships:
                _join(end, pid, membership)
            if each.shut_for_writing:
                end.shutdown(socket.SHUT_WR)
    if unread := {(outer[s.place.pid], s.place.fd): s.unread for s in saved if s.unread}:
        datagrams.deliver(unread, [*outer.values()])


def _options(end: socket.socket) -> dict[Option, bytes]:
    found = {}
    for option in _OPTIONS:
        with contextlib.suppress(OSError):  # It is not for this kind of socket.
            found[option] = end.getsockopt(*option, 4)
    return found


@cache
def _defaults(family: socket.AddressFamily, kind: socket.SocketKind) -> dict[Option, bytes]:
    """Of the options that can be set on such a socket."""
    found = {}
    with contextlib.suppress(OSError), socket.socket(family, kind) as fresh:
        for option, value in _options(fresh).items():
            with contextlib.suppress(OSError):
                fresh.setsockopt(*option, value)
                found[option] = value
    return found


def _join(end: socket.socket, pid: int, membership: Supplement.Membership) -> None:
    """On the device of that name, or else where the node's routes lead."""
    group = network.parsed(membership.group)
    indexes = {device: index for _, index, device in network.multicast_groups(pid)}
    for index in (indexes.get(membership.device, 0), indexes["lo"]):
        with contextlib.suppress(OSError):
            return end.setsockopt(_level(group), _JOIN_GROUP, _group_request(group, index))
    return None


def _level(group: network.Address) -> int:
    return socket.IPPROTO_IP if group.version == 4 else socket.IPPROTO_IPV6


def _group_request(group: network.Address, index: int) -> bytes:
    if group.version == 4:
        return struct.pack("I4xH2x124s", index, socket.AF_INET, group.packed)
    return struct.pack("I4xH6x120s", index, socket.AF_INET6, group.packed)
