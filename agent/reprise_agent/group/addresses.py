"""A job's own addresses and names. Checkpoints depend on them, so they never change."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network

NETWORK = IPv4Network("198.19.0.0/16")
"""Set aside for benchmarks (RFC 2544), so that it hides nothing that a job wants to reach."""
EGRESS = IPv4Network("198.18.255.0/24")
GATEWAY, RESOLVER = EGRESS[2], EGRESS[3]

_HOST_NAME = re.compile(r"[A-Za-z0-9_][\w.-]{0,252}", re.ASCII)


def address_of(part: int) -> IPv4Address:
    return NETWORK[part + 1]


def names_of(host: str, *aliases: str) -> list[str]:
    """The host name first."""
    names = dict.fromkeys([host, host.partition(".")[0], *aliases])
    return [name for name in names if _HOST_NAME.fullmatch(name)]


def qualified(host: str, hosts: str) -> list[str]:
    """Each name by which a resolver finds `host`, given its line in the text of /etc/hosts."""
    longest = max((w for w in hosts.split() if w.startswith(f"{host}.")), key=len, default="")
    labels = longest.split(".")
    return [".".join(labels[:count]) for count in range(2, len(labels) + 1)]


def hosts_file(names: Sequence[Sequence[str]], present: str) -> str:
    """`names` are each part's. The node's own lines must not answer for those."""
    return overridden([f"{address_of(n)} {' '.join(own)}" for n, own in enumerate(names)], present)


def overridden(first: Sequence[str], present: str) -> str:
    """The text of /etc/hosts, with those lines alone answering for their names."""
    lines = list(first)
    taken = {name.lower() for line in first for name in line.partition("#")[0].split()[1:]}
    for address, *known in filter(None, (n.partition("#")[0].split() for n in present.split("\n"))):
        if rest := [name for name in known if name.lower() not in taken]:
            lines.append(" ".join([address, *rest]))
    return "".join(f"{line}\n" for line in lines)


def resolver_file(present: str) -> str:
    """A name server on the node's loopback is out of the job's reach, but slirp4netns's is not."""
    return re.sub(r"(?m)^nameserver\s+(127\.\S+|::1)", f"nameserver {RESOLVER}", present)
