"""One way in which a node does not suit a checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Misfit:
    """A broken rule: its name, what differs here, and why that would break the job."""

    rule: str
    difference: str
    reason: str


def describe(misfits: Iterable[Misfit]) -> str:
    """List every difference, one to a line, with each reason once below those it explains."""
    differences: dict[tuple[str, str], list[str]] = {}
    for misfit in misfits:
        differences.setdefault((misfit.rule, misfit.reason), []).append(misfit.difference)
    lines = []
    for (rule, reason), found in differences.items():
        lines += [f"{rule}: {difference}" for difference in found]
        lines.append(f"  {reason}")
    return "\n".join(lines)
