"""How many runs were cut off, what they held, and whose they were."""

from typing import Any

import polars as pl

from reprise_advisor import usage
from reprise_advisor.aliases import Aliases
from reprise_advisor.cells.moments import DAY, as_text
from reprise_advisor.exports.history import History

LISTED = 25

_STATES = {"timeout": "TIMEOUT", "preempted": "PREEMPTED", "requeued": "REQUEUED"}
_COUNTS = {"timeouts": "TIMEOUT", "preemptions": "PREEMPTED"}
_MOST_PERIODS = 60


def totals(history: History) -> dict[str, Any]:
    figures = {"allocations": pl.col("started").sum()}
    for key, state in (_COUNTS | {"requeues": "REQUEUED"}).items():
        figures[key] = _if_known(history, usage.in_state(state).sum(), "State")
    selections = {f"{name}_": usage.in_state(state) for name, state in _STATES.items()}
    selections |= {"exposed_": usage.IS_INTERRUPTED}
    selections |= {"exposed_one_node_": usage.IS_INTERRUPTED & (pl.col("nodes") == 1)}
    for unit, hours in usage.HOURS.items():
        figures[unit] = _if_known(history, hours.sum(), *usage.NEEDS[unit])
        for prefix, selected in selections.items():
            total = hours.filter(selected).sum()
            figures[prefix + unit] = _if_known(history, total, "State", *usage.NEEDS[unit])
    return history.runs.lazy().select(**figures).collect(engine="streaming").row(0, named=True)


def exposed(history: History) -> dict[str, pl.Expr]:
    """Aggregates of rows that were all interrupted."""
    counts = {key: usage.in_state(state).sum() for key, state in _COUNTS.items()}
    return counts | {
        f"exposed_{unit}": _if_known(history, hours.sum(), *usage.NEEDS[unit])
        for unit, hours in usage.HOURS.items()
    }


def by(history: History, interrupted: pl.DataFrame, kind: str, alias: Aliases) -> list[Any]:
    """The applications, users, accounts or partitions with the most exposed."""
    groups = interrupted.group_by(kind).agg(**exposed(history), users=pl.col("user").n_unique())
    groups = groups.sort(
        "exposed_node_hours",
        "timeouts",
        pl.col(kind).cast(pl.String),
        descending=[True, True, False],
    ).head(LISTED)
    runs = history.runs
    counts = runs[kind].filter(runs["started"] & runs[kind].is_in(groups[kind].implode()))
    groups = groups.join(counts.value_counts(name="allocations"), kind, maintain_order="left")
    return [{"name": alias(kind, row.pop(kind)), **row} for row in groups.to_dicts()]


def periods(history: History, interrupted: pl.DataFrame) -> list[Any]:
    """By the day or week in which the runs ended. A long history takes several weeks at a time."""
    ends = history.runs["end"].drop_nulls()
    if ends.is_empty():
        return []
    first, last = (int(moment) // DAY for moment in (ends.min(), ends.max()))  # type: ignore[arg-type]
    days = 1 if last - first < 28 else 7 * (1 + (last - first) // (7 * _MOST_PERIODS))
    period = ((pl.col("end") // DAY - first) // days).alias("period")
    sums = exposed(history)
    found = interrupted.group_by(period).agg(**sums).rows_by_key("period", named=True, unique=True)
    nothing = interrupted.clear().select(**sums).row(0, named=True)
    return [
        {
            "start": as_text(start * DAY)[:10],
            "days": min(days, last + 1 - start),
            **found.get(index, nothing),
        }
        for index, start in enumerate(range(first, last + 1, days))
    ]


def _if_known(history: History, figure: pl.Expr, *facts: str) -> pl.Expr:
    return figure if history.has(*facts) else pl.lit(None, pl.Float64)
