"""Slurm's short ways to list nodes, and counts by node."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from reprise_proto.errors import RepriseError

_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_ITEM = re.compile(rf"(?:[^,\[\]\s]|\[{_RANGE}(?:,{_RANGE})*\])+")
_MOST = 1 << 16
_LONGEST_NAME = 255

Item = TypeVar("Item")


def names(hostlist: str) -> list[str]:
    """Those in a list such as `n[08-10,12],m`, in its order."""
    if _ITEM.sub("", hostlist).replace(",", "").strip():
        raise RepriseError(f"{hostlist!r} is not a list of nodes.")
    found: list[str] = []
    for item in _ITEM.findall(hostlist):
        pieces = re.split(r"\[(.*?)\]", item)
        if len("0".join(pieces[::2])) > _LONGEST_NAME:
            raise RepriseError(f"{item[:_LONGEST_NAME]!r} is too long for a node's name.")
        choices = (_numbers(piece) if odd % 2 else [piece] for odd, piece in enumerate(pieces))
        room = _MOST - len(found)
        begun = [""]
        for choice in choices:
            ends = _at_most(room, choice)
            begun = _at_most(room, (start + end for start in begun for end in ends))
        found += begun
    return found


def ranged(nodes: Iterable[str]) -> str:
    """An `scontrol` without readline cuts a line at 4,095 bytes."""
    items, numbered = [], defaultdict(list)
    for node in sorted(set(nodes)):
        if found := re.fullmatch(r"(.*?)([0-9]{1,18})", node):
            numbered[found[1], len(found[2])].append(found[2])
        else:
            items.append(node)
    for (stem, _), numbers in numbered.items():
        runs = itertools.groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
        ends = ([number for _, number in run] for _, run in runs)
        spans = ",".join(run[0] + f"-{run[-1]}" * (len(run) > 1) for run in ends)
        items.append(f"{stem}[{spans}]" if len(numbers) > 1 else stem + spans)
    return ",".join(items)


def _numbers(ranges: str) -> Iterator[str]:
    for pair in (each.split("-") for each in ranges.split(",")):
        for number in range(int(pair[0]), int(pair[-1]) + 1):
            yield str(number).zfill(len(pair[0]))


def _at_most(room: int, items: Iterable[Item]) -> list[Item]:
    if len(kept := list(itertools.islice(items, room + 1))) > room:
        raise RepriseError(f"a list of nodes cannot have more than {_MOST}.")
    return kept


def counts(text: str) -> list[int]:
    """Those in a list such as `4(x2),2`."""
    found = re.findall(r"([0-9]{1,18})(?:\(x([0-9]{1,18})\))?", text)
    return _at_most(_MOST, (int(count) for count, times in found for _ in range(int(times or 1))))


def spelled(numbers: Iterable[int]) -> str:
    runs = ((count, len(list(same))) for count, same in itertools.groupby(numbers))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
