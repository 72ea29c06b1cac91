"""Slurm's short ways to list nodes, and counts by node."""

import itertools
import re
from collections.abc import Iterable

from reprise_proto.errors import RepriseError

_ITEM = re.compile(r"(?:[^,\[\]\s]|\[[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\])+")
_MOST = 1 << 16


def names(hostlist: str) -> list[str]:
    """Those in a list such as `n[08-10,12],m`, in its order."""
    if _ITEM.sub("", hostlist).replace(",", "").strip():
        raise RepriseError(f"{hostlist!r} is not a list of nodes.")
    found: list[str] = []
    for item in _ITEM.findall(hostlist):
        pieces = re.split(r"\[(.*?)\]", item)
        choices = (_numbers(piece) if odd % 2 else [piece] for odd, piece in enumerate(pieces))
        found += map("".join, itertools.islice(itertools.product(*choices), _MOST))
    return found


def _numbers(ranges: str) -> list[str]:
    ends = (each.split("-") for each in ranges.split(","))
    return [
        str(number).zfill(len(pair[0]))
        for pair in ends
        for number in range(int(pair[0]), int(pair[-1]) + 1)[:_MOST]
    ]


def counts(text: str) -> list[int]:
    """Those in a list such as `4(x2),2`."""
    found = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", text)
    return [int(count) for count, times in found for _ in range(int(times or 1))]


def spelled(numbers: Iterable[int]) -> str:
    runs = ((count, len(list(same))) for count, same in itertools.groupby(numbers))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
