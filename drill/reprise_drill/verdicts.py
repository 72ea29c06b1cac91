"""What a drill can find. The words are released."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["passed", "failed", "inconclusive", "misfit"]
""""misfit" is only said of two kinds of node: Reprise rightly refuses to move a job so."""


@dataclass(frozen=True)
class Case:
    name: str
    verdict: Verdict
    why: str
    seconds: float = 0
    output: str = ""


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """A drill that tried nothing has proved nothing."""
    found = set(verdicts)
    if "failed" in found:
        return "failed"
    return "inconclusive" if "inconclusive" in found or "passed" not in found else "passed"


def tally(verdicts: list[Verdict]) -> str:
    order: tuple[Verdict, ...] = ("passed", "misfit", "failed", "inconclusive")
    return ", ".join(f"{verdicts.count(each)} {each}" for each in order if each in verdicts)
