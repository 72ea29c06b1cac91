"""A process's network namespace, as /proc shows it."""

import contextlib
import ipaddress
import re
import socket
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from reprise_core.linux import processes, syscalls

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
End = tuple[Address, int]


@dataclass(frozen=True)
class TcpSocket:
    own: End
    peer: End
    state: int
    undelivered: int
    unread: int
    inode: int
    """0 once no process has it."""


def tcp_sockets(pid: int) -> list[TcpSocket]:
    return [
        TcpSocket(
            *(_end(row[1]), _end(row[2]), int(row[3], 16)),
            *(int(row[4][:8], 16), int(row[4][9:], 16), int(row[9])),
        )
        for table in ("tcp", "tcp6")
        for row in map(str.split, _read(pid, table).splitlines()[1:])
    ]


def held_sockets(pids: Sequence[int]) -> dict[int, tuple[int, int]]:
    """By inode, a pid and a descriptor that hold each."""
    return {
        int(name[8:-1]): (pid, fd)
        for pid in reversed(pids)
        for fd, name in processes.descriptors(pid).items()
        if name.startswith("socket:[")
    }


def borrowed(pid: int, fd: int) -> socket.socket:
    """The process's own socket. Nothing about it may be changed, not even whether it blocks."""
    return socket.socket(fileno=syscalls.copy_descriptor(pid, fd))


def multicast_groups(pid: int) -> list[tuple[Address, int, str]]:
    """Those that any socket has joined, each with its device's index and name."""
    found: list[tuple[Address, int, str]] = []
    for index, device, rows in re.findall(
        r"(?m)^(\d+)\s+([^\s:]+).*\n((?:\t.*\n)*)", _read(pid, "igmp")
    ):
        groups = (address([int(row.split()[0], 16)]) for row in rows.splitlines())
        found += ((group, int(index), device) for group in groups)
    for index, device, group, *_ in map(str.split, _read(pid, "igmp6").splitlines()):
        found.append((ipaddress.ip_address(bytes.fromhex(group)), int(index), device))
    return found


def inner_connections(pids: Sequence[int]) -> Iterator[tuple[TcpSocket, int, int]]:
    """Each end of the connections among these processes, with a pid and descriptor that hold it."""
    held = held_sockets(pids)
    own = {
        (found.own, found.peer): (found, *held[found.inode])
        for pid in pids[:1]
        for found in tcp_sockets(pid)
        if found.inode in held
    }
    return (end for (here, there), end in own.items() if (there, here) in own)


def local_addresses(pid: int) -> set[Address]:
    four = re.findall(r"-- ([\d.]+)\n\s+/32 host LOCAL", _read(pid, "fib_trie"))
    six = [bytes.fromhex(row[:32]) for row in _read(pid, "if_inet6").splitlines()]
    return {*map(ipaddress.ip_address, four), *map(ipaddress.ip_address, six)}


def address(words: Sequence[int]) -> Address:
    """From the kernel's 32-bit words. An IPv4 address is the same whichever socket holds it."""
    return parsed(struct.pack(f"={len(words)}I", *words))


def parsed(given: str | bytes) -> Address:
    found = ipaddress.ip_address(given)
    return getattr(found, "ipv4_mapped", None) or found


def _end(text: str) -> End:
    host, port = text.split(":")
    return address([int(word, 16) for word in re.findall(".{8}", host)]), int(port, 16)


def _read(pid: int, table: str) -> str:
    with contextlib.suppress(FileNotFoundError):  # IPv6 may be switched off.
        return Path(f"/proc/{pid}/net/{table}").read_text()
    return ""
