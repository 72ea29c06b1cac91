"""Sorting a cluster's nodes into kinds, by what its scheduler knows of them."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

from reprise_proto.errors import Cause, RepriseError

MOST_KINDS = 10
"""A drill runs a job for each pair."""


@dataclass(frozen=True)
class Node:
    name: str
    architecture: str
    traits: tuple[str, ...]
    trouble: str = ""
    """Why it takes no job."""


@dataclass(frozen=True)
class Kind:
    name: str
    nodes: tuple[Node, ...]

    @property
    def usable(self) -> list[str]:
        return [node.name for node in self.nodes if not node.trouble]

    @property
    def architecture(self) -> str:
        return next(filter(None, (node.architecture for node in self.nodes)), "")

    @property
    def traits(self) -> list[str]:
        return list(filter(None, (self.architecture, *self.nodes[0].traits)))


def kinds_of(nodes: Sequence[Node], named: Sequence[str]) -> list[Kind]:
    """If nodes are `named`, each is a kind of its own, and no other takes part."""
    known = {node.name: node for node in nodes}
    if strangers := [name for name in named if name not in known]:
        raise RepriseError(
            f"--nodes names {strangers[0]!r}, which is not among the nodes that a drill can use.",
            f"Those are {few(list(known))}.",
            Cause.INVALID_ARGUMENT,
        )
    groups: dict[object, list[Node]] = {name: [known[name]] for name in named}
    for node in () if named else nodes:
        groups.setdefault((node.architecture, node.traits), []).append(node)
    if len(groups) > MOST_KINDS:
        raise RepriseError(
            f"there are {len(groups)} kinds of node, and a drill takes at most {MOST_KINDS}.",
            "Say which features tell them apart with --node-kinds, or name some with --nodes.",
            Cause.INVALID_ARGUMENT,
        )
    names = list(map(str, groups)) if named else string.ascii_uppercase
    return [Kind(name, tuple(group)) for name, group in zip(names, groups.values(), strict=False)]


def kernel_series(release: str) -> str:
    """Releases within a series restore each other's checkpoints."""
    found = re.search(r"[0-9]+\.[0-9]+", release)
    return f"Linux {found[0]}" if found else ""


def few(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if names[most:] else ""
    return ", ".join(names[:most]) + more
