"""Floods of short jobs, and what packing them into hour-long ones would save."""

from typing import Any

import polars as pl

from reprise_advisor import usage
from reprise_advisor.aliases import Aliases
from reprise_advisor.cells.moments import DAY
from reprise_advisor.exports.history import History
from reprise_advisor.screening.exposure import LISTED
from reprise_proto.units import format_duration

NEEDS = ("JobName", "Elapsed")

_SHORT_SECONDS = 300
_LEAST_JOBS = 100
_PACKED_SECONDS = 3600


def floods(history: History, overhead: float, alias: Aliases) -> dict[str, Any]:
    who = ["user", "application"]
    jobs, packed = pl.col("jobs"), pl.col("packed_jobs")
    short = history.runs.lazy().filter(
        "started",
        pl.col("elapsed") < _SHORT_SECONDS,
        pl.col("state").is_in(["COMPLETED", "UNKNOWN"]),
    )
    days = (
        short.group_by(*who, day=pl.col("start") // DAY)
        .agg(
            pl.col("nodes", "gpus").mean(),
            jobs=pl.len().cast(pl.Int64),
            seconds=pl.col("elapsed").cast(pl.Int64).sum(),
            waited=usage.WAIT.mean() * pl.len(),
        )
        .with_columns(
            packed_jobs=(pl.col("seconds") / _PACKED_SECONDS).ceil().clip(1).cast(pl.Int64)
        )
    )
    saved = (jobs - packed) * overhead / 3600

    def total(hours: pl.Expr) -> pl.Expr:
        return pl.when(hours.count() > 0).then(hours.sum())

    found = (
        days.group_by(who)
        .agg(
            jobs.sum(),
            packed.sum(),
            mean_seconds=pl.col("seconds").sum() / jobs.sum(),
            mean_wait_seconds=total(pl.col("waited")) / jobs.sum(),
            saved_node_hours=total(saved * pl.col("nodes")),
            saved_gpu_hours=total(saved * pl.col("gpus")),
        )
        .filter(jobs >= _LEAST_JOBS, packed * 2 <= jobs)
        .with_columns(overhead_share=overhead / (overhead + pl.col("mean_seconds")))
        .sort(jobs - packed, *(pl.col(name).cast(pl.String) for name in who), descending=True)
        .collect(engine="streaming")
    )
    return {
        "rule": (
            f"A flood is {_LEAST_JOBS} or more jobs of one user's application that completed in "
            f"under {format_duration(_SHORT_SECONDS)}. Each day's are packed into jobs of an hour. "
            f"Every job is assumed to spend {format_duration(overhead)} on scheduling and loading "
            "besides its work (--overhead): accounting does not measure that."
        ),
        "overhead_seconds": overhead,
        "jobs": found["jobs"].sum(),
        "packed_jobs": found["packed_jobs"].sum(),
        **{
            f"saved_{unit}": found[f"saved_{unit}"].sum() if history.has(*needs) else None
            for unit, needs in usage.NEEDS.items()
        },
        "groups": [
            row | {kind: alias(kind, row[kind]) for kind in who}
            for row in found[:LISTED].to_dicts()
        ],
    }
