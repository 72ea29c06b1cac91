"""Chains: the runs that are one piece of work, through requeues and resubmissions.

Accounting does not say that one job continues another, so this is a rule, and `rule` states it.
Each job continues at most one other. Otherwise a sweep of 100 timeouts followed by one new job
would count as 100 resubmissions.
"""

from typing import Any

import polars as pl

from reprise_advisor.cells.states import INTERRUPTED
from reprise_proto.units import format_duration

NEEDS = ("State", "User", "JobName", "Submit", "Start", "Elapsed")
REQUEUED, SAME_NAME, SIMILAR_NAME = HOW = ("requeued", "same_name", "similar_name")

_LINKS: dict[str, Any] = {"row": pl.UInt32, "next": pl.UInt32, "how": pl.Enum(HOW)}


def rule(within: float) -> str:
    return (
        "A run that timed out or was preempted is followed by the next run of the same job id. "
        "Failing that, it is followed by the same user's first job with the same name, or else of "
        f"the same application, that became eligible within {format_duration(within)} after it "
        "ended. An array task is followed only by a task with the same index, and a job follows "
        "at most one other."
    )


def links(runs: pl.DataFrame, within: float) -> pl.DataFrame:
    """For each `row` of `runs` that is followed: by which `next` row, and `how`."""
    runs = runs.with_row_index("row")
    found = _requeues(runs)
    for how, likeness in ((SAME_NAME, "name"), (SIMILAR_NAME, "application")):
        found = pl.concat([found, _resubmissions(runs, found, likeness, how, round(within))])
    return found


def members(found: pl.DataFrame) -> pl.DataFrame:
    """Each `row` that is linked to another, in order, with its `chain`: the first row."""
    following = dict(zip(found["row"].to_list(), found["next"].to_list(), strict=True))
    rows, chains, places = [], [], []
    for first in sorted(following.keys() - following.values()):
        row: int | None = first
        place = 0
        while row is not None:
            rows.append(row)
            chains.append(first)
            places.append(place)
            row, place = following.get(row), place + 1
    columns = {"row": rows, "chain": chains, "place": places}
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.UInt32))


def _key(*columns: str) -> pl.Expr:
    key = pl.lit(0, pl.UInt64)
    for column in columns:
        key = (key ^ pl.col(column).to_physical().hash()).hash()
    return key.alias("key")


def _requeues(runs: pl.DataFrame) -> pl.DataFrame:
    key = pl.col("key")
    keyed = runs.select("row", "number", "start", _key("number", "task", "user", "name"))
    ordered = keyed["key"].sort()
    repeated = ordered.filter(ordered == ordered.shift(1)).implode()
    keyed = keyed.filter(key.is_in(repeated), pl.col("number").is_not_null())
    keyed = keyed.sort("key", "start", "row", nulls_last=True)
    keyed = keyed.with_columns(next=pl.col("row").shift(-1)).filter(key == key.shift(-1))
    return keyed.select("row", "next", how=pl.lit(REQUEUED, _LINKS["how"]))


def _resubmissions(
    runs: pl.DataFrame, found: pl.DataFrame, likeness: str, how: str, within: int
) -> pl.DataFrame:
    row, key = pl.col("row"), pl.col("key")
    keyed = runs.select("row", "state", "ready", "start", "end", _key("user", likeness, "task"))
    # A job that took no time at all must not follow itself.
    ended = keyed.filter(
        pl.col("state").is_in(INTERRUPTED),
        pl.col("end").is_not_null(),
        ~row.is_in(found["row"].implode()),
    ).select("row", "key", moment=pl.max_horizontal("end", pl.col("start") + 1))
    groups = ended.select(key.unique().sort()).with_row_index("group")
    # One number orders by group and then by time.
    place = (pl.col("group").cast(pl.Int64) * 2**36 + pl.col("moment")).alias("place")
    ended = ended.join(groups, "key").select("row", place).sort("place", "row")
    later = (
        keyed.lazy()
        .select("row", "key", moment="ready")
        .filter(~row.is_in(found["next"].implode()))
        .drop_nulls()
        .join(groups.lazy(), "key", maintain_order="left")
        .select("row", place)
        .sort("place", maintain_order=True)
        .collect()
    )
    firsts = later["place"].search_sorted(ended["place"], "left").to_list()
    stops = later["place"].search_sorted(ended["place"] + within, "right").to_list()
    rows, chosen, free = [], [], 0
    for source, first, stop in zip(ended["row"].to_list(), firsts, stops, strict=True):
        if (free := max(free, first)) < stop:
            rows.append(source)
            chosen.append(free)
            free += 1
    following = later["row"].gather(pl.Series(chosen, dtype=pl.UInt32))
    return pl.DataFrame({"row": rows, "next": following, "how": [how] * len(rows)}, _LINKS)
