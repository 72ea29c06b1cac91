"""The messages of PMI-1 and PMI-2, as MPICH and Slurm's libpmi2 spell them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

LONGEST_VALUE = 1024

_LENGTH_DIGITS = 6
_IN_A_LINE = re.compile(r"([^\s=]+)=((?:\\.|\S)*)")
_IN_A_FRAME = re.compile(r"([^;=]+)=((?:;;|[^;])*);")
_ENCODING = "latin-1"


@dataclass(frozen=True)
class Request:
    fields: Mapping[str, str]
    """Values keep their escapes, since they only ever go back to a client of the same kind."""

    framed: bool
    """PMI-2 puts its length before a message. PMI-1 has lines, and both begin with one."""

    @property
    def command(self) -> str:
        return self.fields.get("cmd") or self.fields.get("mcmd", "")

    def reply(self, command: str, fields: Mapping[str, object]) -> bytes:
        thread = {"thrid": self.fields["thrid"]} if "thrid" in self.fields else {}
        pairs = [f"{k}={v}" for k, v in {"cmd": command, **thread, "rc": 0, **fields}.items()]
        if not self.framed:
            return (" ".join(pairs) + "\n").encode(_ENCODING)
        body = ";".join(pairs) + ";"
        return f"{len(body):<{_LENGTH_DIGITS}}{body}".encode(_ENCODING)


def read(stream: IO[bytes]) -> Request | None:
    """None at the end."""
    start = stream.readline(_LENGTH_DIGITS)
    if len(start) == _LENGTH_DIGITS and start.strip().isdigit():
        body = stream.read(int(start)).decode(_ENCODING)
        return Request(dict(_IN_A_FRAME.findall(body)), framed=True)
    line = start if start.endswith(b"\n") else start + stream.readline()
    return Request(dict(_IN_A_LINE.findall(line.decode(_ENCODING))), framed=False) if line else None


def process_mapping(places: Sequence[int]) -> str | None:
    """Which ranks share a node. None if that is too long to tell, and then they find it out.

    A block is (first node, nodes, ranks on each). A client repeats the blocks until it has all.
    """
    blocks: list[list[int]] = []
    for place, run in itertools.groupby(places[: _period(places)]):
        count = len(list(run))
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (place, count):
            blocks[-1][1] += 1
        else:
            blocks.append([place, 1, count])
    text = "(vector," + ",".join("({},{},{})".format(*block) for block in blocks) + ")"
    return text if len(text) < LONGEST_VALUE else None


def _period(places: Sequence[int]) -> int:
    """The number of nodes, if the ranks are dealt out to them in turn."""
    nodes = max(places) + 1
    in_turn = nodes > 1 and all(place == rank % nodes for rank, place in enumerate(places))
    return nodes if in_turn else len(places)
