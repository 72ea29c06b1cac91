"""From a measure and its threshold to pass, fail or too little data.

A verdict needs the whole 95% interval on one side of the threshold.
"""

import math
from collections.abc import Iterable
from typing import Any

from reprise_advisor.trial.measures import Measure

PASS, FAIL, TOO_LITTLE = "pass", "fail", "too little data"


def judged(measure: Measure, threshold: float | None, is_share: bool = False) -> dict[str, Any]:
    """A share must not fall below its threshold. Anything else must not rise above it."""
    unchanged = 0 if is_share else 1
    value, low, high = None, -math.inf, math.inf
    if measure.change:
        value = None if measure.change.value is None else measure.change.value - unchanged
        if not measure.doubt:
            low, high = (end - unchanged for end in measure.change.interval())
    verdict, why = None, measure.doubt
    if threshold is not None:
        good, bad = (
            (low >= threshold, high < threshold)
            if is_share
            else (high <= threshold, low > threshold)
        )
        verdict = FAIL if bad else PASS if good and not measure.caveat else TOO_LITTLE
        if verdict == TOO_LITTLE:
            why = why or (measure.caveat if good else "the interval spans the threshold")
    return {
        "before": measure.before,
        "after": measure.after,
        "change": value,
        "interval": [end if math.isfinite(end) else None for end in (low, high)],
        "threshold": threshold,
        "verdict": verdict,
        "why": why,
    }


def overall(verdicts: Iterable[str | None]) -> str | None:
    given = set(verdicts)
    return next((verdict for verdict in (FAIL, TOO_LITTLE, PASS) if verdict in given), None)
