"""How many nodes and GPUs a job held. None where the cell does not say."""

import functools
import re

from reprise_advisor.cells.numbers import number

_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def tres_nodes(tres: str) -> int | None:
    return _counts(tres).get("node")


def tres_gpus(tres: str) -> int | None:
    """`gres/gpu:a100=1,gres/gpu=1` is one GPU, and `gres/gpumem` is none."""
    counts = _counts(tres)
    if "gres/gpu" in counts:
        return counts["gres/gpu"]
    if not counts or tres.endswith("+"):
        return None
    return sum(count for name, count in counts.items() if name.startswith("gres/gpu:"))


def gres_gpus(gres: str) -> int | None:
    """AllocGRES, which Slurm had before 20.11: `gpu:2` or `gpu:v100:2`."""
    if gres.endswith("+"):
        return None
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,]+)?:([0-9]{1,9})(?=[,(]|$)", gres)))


def listed_nodes(hosts: str) -> int | None:
    """Of a list such as `n[1-4,7],gpu2`."""
    if hosts == "None assigned":
        return 0
    if not hosts or hosts.endswith("+"):
        return None
    total = 0
    for host in _HOST.findall(hosts):
        count = 1
        for ranges in re.findall(r"\[([^\]]*)\]", host):
            count *= sum(
                int(last or first) - int(first) + 1 for first, last in _RANGE.findall(ranges)
            )
        total += count
    return total if 0 < total < 2**31 else None


@functools.lru_cache(1 << 14)
def _counts(tres: str) -> dict[str, int]:
    """An entry that a fixed width cut off ends in `+`, and so is not a number."""
    entries = (entry.strip().partition("=") for entry in tres.lower().split(","))
    counts = {name: number(count.upper()) for name, _, count in entries}
    return {name: count for name, count in counts.items() if count is not None}
