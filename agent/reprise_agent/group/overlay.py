"""The devices of a job's network, which all vanish with its namespace.

    job0 (a bridge, with the part's address) -- wire0 (VXLAN) == the node's network
     '-- carrier0 -- carrier1 (a veth pair, which leads nowhere)
    tap0 (the default route) -- slirp4netns, except in a pod

A bridge without a port has no carrier, and a library that chose its interface while the link was
cut would pass job0 over for good. So it keeps one.

Nothing is learnt or flooded: each part is told every other's hardware address. Those and the VXLAN
id are secrets of the run, so no other job can send a frame that is accepted, or get one.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from reprise_agent.group import addresses
from reprise_agent.linux import namespaces
from reprise_core.linux import syscalls
from reprise_proto.errors import RepriseError
from reprise_proto.v1.group_pb2 import GroupNote, GroupSite

EGRESS_MTU = 65520

_BRIDGE, _WIRE, _TAP = "job0", "wire0", "tap0"
_CARRIERS = ("carrier0", "carrier1")
_DEVICES = (*_CARRIERS, _BRIDGE, _WIRE)
_CARRIER_SECONDS = 30
_VXLAN_BYTES = 50
_RUNNING, _NO_ARP, _ON_LINK, _PERMANENT = 0x40, 0x80, 4, 0x80
_SETTINGS = {
    # By default a connection is given up after 15 minutes, which a large checkpoint can take.
    "ipv4/tcp_retries2": "255",
    **{f"ipv4/conf/{device}/drop_unicast_in_l2_multicast": "1" for device in _DEVICES},
    **{f"ipv6/conf/{device}/disable_ipv6": "1" for device in _DEVICES},
}


def locate(node: int, site: GroupSite) -> tuple[str, int]:
    """Where other nodes reach this one, and the largest packet that a job may send."""

    def find() -> tuple[str, int]:
        with _netlink() as links:
            own = {a.get_attr("IFA_ADDRESS"): a["index"] for a in links.get_addr(socket.AF_INET)}
            own = {text: index for text, index in own.items() if _leads_out(text)}
            if site.interface:
                wanted = links.link_lookup(ifname=site.interface)
                found = [text for text, index in own.items() if index in wanted]
            else:
                routed = [r.get_attr("RTA_OIF") for r in links.get_default_routes(socket.AF_INET)]
                found = [text for text in _own_name_resolved() if text in own]
                found += [text for text, index in own.items() if index in routed or len(own) == 1]
            if not found:
                raise RepriseError(
                    f"{os.uname().nodename} has no IPv4 address for other nodes to reach it at.",
                    "Name the interface that has one with group-interface in the site's file.",
                )
            return found[0], links.get_links(own[found[0]])[0].get_attr("IFLA_MTU") - _VXLAN_BYTES

    return namespaces.inside(node, find)


def wire(
    node: int,
    job: int,
    index: int,
    places: Sequence[GroupNote],
    site: GroupSite,
    secret: Callable[[str], bytes],
) -> None:
    """`node` and `job` are network namespaces, and in a pod the same. The link is left cut."""
    mtu = min(place.mtu for place in places)

    def hardware(part: int) -> str:
        return (b"\x02" + secret(f"part {part}")[:5]).hex(":")

    def make_wire() -> None:
        with _netlink() as links:
            vxlan = {
                "vxlan_id": int.from_bytes(secret("id")[:3]),
                "vxlan_port": site.port,
                "vxlan_local": places[index].address,
                "vxlan_learning": 0,
            }
            links.link("add", ifname=_WIRE, kind="vxlan", mtu=mtu, net_ns_fd=job, **vxlan)

    def furnish() -> None:
        with _netlink() as links:
            links.link("add", ifname=_BRIDGE, kind="bridge", address=hardware(index))
            bridge, vxlan = map(socket.if_nametoindex, (_BRIDGE, _WIRE))
            port, end = _CARRIERS
            links.link("add", ifname=port, kind="veth", peer=end, mtu=mtu, master=bridge)
            _configure(_SETTINGS)
            links.link("set", index=bridge, mtu=mtu, flags=_NO_ARP, change=_NO_ARP)
            for device in map(socket.if_nametoindex, ("lo", *_DEVICES)):
                links.link("set", index=device, state="up")
            own = str(addresses.address_of(index))
            links.addr("add", index=bridge, address=own, prefixlen=addresses.NETWORK.prefixlen)
            for part in set(range(len(places))) - {index}:
                theirs, mac = str(addresses.address_of(part)), hardware(part)
                links.neigh("add", ifindex=bridge, dst=theirs, lladdr=mac, state=_PERMANENT)
                links.fdb("add", ifindex=vxlan, dst=places[part].address, lladdr=mac)
            deadline = time.monotonic() + _CARRIER_SECONDS  # Some kernels take a second to say so.
            while not links.get_links(bridge)[0]["flags"] & _RUNNING:
                if time.monotonic() > deadline:
                    raise RepriseError(f"cannot make the job's network: {_BRIDGE} has no carrier.")
                time.sleep(0.01)

    namespaces.inside(node, make_wire)
    namespaces.inside(job, furnish)


def wire_alone(job: int, index: int) -> None:
    """The part's address, with no way to the others."""

    def furnish() -> None:
        with _netlink() as links:
            links.link("add", ifname=_BRIDGE, kind="bridge")
            bridge, own = socket.if_nametoindex(_BRIDGE), str(addresses.address_of(index))
            links.link("set", index=bridge, state="up")
            links.addr("add", index=bridge, address=own, prefixlen=addresses.NETWORK.prefixlen)

    namespaces.inside(job, furnish)


def add_tap(job: int, index: int) -> int:
    """For slirp4netns. It has no address, which MPI would offer to the other ranks."""

    def add() -> int:
        tap, device = syscalls.open_tap(_TAP), socket.if_nametoindex(_TAP)
        _configure({f"ipv6/conf/{_TAP}/disable_ipv6": "1"})
        with _netlink() as links:
            links.link("set", index=device, mtu=EGRESS_MTU, state="up")
            gateway, own = map(str, (addresses.GATEWAY, addresses.address_of(index)))
            links.route("add", gateway=gateway, oif=device, flags=_ON_LINK, prefsrc=own)
        return tap

    return namespaces.inside(job, add)


def unwire(job: int) -> None:
    """At once. The kernel takes its time over a namespace, and the next try needs the id."""

    def remove() -> None:
        with _netlink() as links:
            for name in reversed(_DEVICES):
                for device in links.link_lookup(ifname=name):
                    links.link("del", index=device)

    namespaces.inside(job, remove)


def set_link(job: int, connected: bool) -> None:
    """A cut link drops packets both ways in silence, so the job sees only a delay."""
    namespaces.inside(job, lambda: syscalls.set_bridge_port(_BRIDGE, _WIRE, connected))


def _configure(settings: Mapping[str, str]) -> None:
    for name, value in settings.items():
        with contextlib.suppress(FileNotFoundError):  # IPv6 may be switched off.
            Path("/proc/sys/net", name).write_text(value)


@contextlib.contextmanager
def _netlink() -> Iterator[Any]:
    from pyroute2 import IPRoute, NetlinkError

    try:
        with IPRoute() as links:
            yield links
    except NetlinkError as error:
        raise RepriseError(
            f"cannot make the job's network: {os.strerror(error.code)}.",
            "The kernel needs vxlan, bridge, veth and tun, and group-port must be free.",
        ) from None


def _leads_out(address: str) -> bool:
    return not ip_address(address).is_loopback and ip_address(address) not in addresses.NETWORK


def _own_name_resolved() -> list[str]:
    try:
        return socket.gethostbyname_ex(os.uname().nodename)[2]
    except OSError:
        return []
