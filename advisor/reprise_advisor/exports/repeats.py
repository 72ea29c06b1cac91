"""Which rows are the same run, seen twice. A run is a job id and a start.

An id alone will not do, since each run of a requeued job has it, and Slurm reuses ids.
"""

import polars as pl

from reprise_advisor.cells.moments import Calendar
from reprise_advisor.cells.states import UNFINISHED
from reprise_advisor.exports.ledger import KINDS, Ledger

_AS_PRINTED, _CONVERTED, _ROUNDED = range(3)
_KIND = pl.Enum(KINDS)


def clock_of(calendar: Calendar) -> int:
    """Times can be compared exactly only between files with the same clock."""
    if calendar.converted:
        return _CONVERTED
    return _AS_PRINTED if calendar.has_seconds else _ROUNDED


def kinds(runs: pl.DataFrame, facts: set[str], ledger: Ledger) -> pl.Series:
    """What each row is. `facts` are those that every file has."""
    found = runs.select(
        pl.when("started")
        .then(pl.lit("allocations", _KIND))
        .otherwise(pl.lit("never_started", _KIND))
    ).to_series()
    job = pl.col("number").cast(pl.UInt64) * 2**32 + pl.col("task").reinterpret(signed=False)
    if "Cluster" in facts:
        job = job.hash() ^ pl.col("cluster").to_physical().hash(1)
    shared = runs.select((_repeated(job) & pl.col("number").is_not_null()).arg_true()).to_series()
    columns = ("state", "submit", "start", "elapsed", "started", "owned", "clock")
    rows = runs.select(*columns, job=job)[shared].with_columns(row=shared)

    # A spreadsheet makes the step 12.0 into 12, but a step has no user or partition.
    step = ~pl.col("owned") & pl.col("job").is_in(rows["job"].filter(rows["owned"]).implode())
    step &= pl.col("clock").is_in(rows["clock"].filter(rows["owned"]).unique().implode())
    marked = rows.with_columns(step=step if {"User", "Partition", "Timelimit"} & facts else False)
    steps, rows = marked.filter("step")["row"], marked.filter(~pl.col("step"))

    kept = _across_clocks(_latest(rows, "Start" in facts), ledger)
    repeats = rows.join(kept, "row", "anti")["row"]
    return found.cast(pl.String).scatter(steps, "steps").scatter(repeats, "duplicates").cast(_KIND)


def _repeated(values: pl.Expr) -> pl.Expr:
    """By sorting, which takes a fraction of the memory of a hash table."""
    ordered = values.sort()
    return values.is_in(ordered.filter(ordered == ordered.shift(1)).implode())


def _latest(rows: pl.DataFrame, has_start: bool) -> pl.DataFrame:
    """Of each run, the row from the latest export. A waiting job may have started since."""
    unfinished = pl.col("state").is_in(UNFINISHED)
    which = ["job", "start"] if has_start else ["job", "state", "elapsed"]
    which += [pl.when(~pl.col("started")).then("submit").alias("queued")]  # type: ignore[list-item]
    rows = rows.with_columns(key=pl.struct(which).hash())
    rows = rows.sort(unfinished, -pl.col("elapsed"), "row").filter(
        pl.col("key").is_first_distinct()
    )
    went_on = rows.filter(pl.col("started"))
    waited = rows.filter(~pl.col("started"), unfinished)
    overtaken = waited.join(went_on, ["job", "submit"], "semi", nulls_equal=True)
    if not has_start:
        running = went_on.filter(unfinished)
        ended = went_on.filter(~unfinished, pl.col("state") != "REQUEUED")
        overtaken = pl.concat([overtaken, running.join(ended, "job", "semi")])
    return rows.join(overtaken, "row", "anti")


def _across_clocks(rows: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Where starts cannot be compared, a run is known by how it ended and how long it took."""
    if rows["clock"].n_unique() < 2:
        return rows
    same = ["job", "state", "elapsed"]
    repeat = pl.col("clock") > pl.col("clock").min().over(same)
    ended_elsewhere = (
        pl.col("state").is_in(UNFINISHED)
        & (
            pl.col("start").filter(~pl.col("state").is_in(UNFINISHED)).max().over("job")
            > pl.col("start") - 900
        )
        & (pl.col("clock").n_unique().over("job") > 1)
    )
    apart = (pl.col("start") - pl.col("start").min().over(same)).filter(pl.len().over(same) == 2)
    if (rows.select(apart.mean()).item() or 0) > 400:
        ledger.remark(
            "The files are in different time zones. Set TZ to the cluster's, as in "
            "TZ=Europe/Oslo, so that Unix times are read on the same clock as the others."
        )
    return rows.filter(~repeat, ~ended_elsewhere.fill_null(False))
