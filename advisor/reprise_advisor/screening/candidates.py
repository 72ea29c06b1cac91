"""Whose jobs to try Reprise on first. A candidate is one user's application."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from reprise_advisor import applications
from reprise_advisor.aliases import Aliases
from reprise_advisor.cells import job_ids
from reprise_advisor.exports.history import History
from reprise_advisor.screening.exposure import exposed
from reprise_proto.units import format_duration

QUESTIONS = (
    "Does it checkpoint itself?",
    "How old was that checkpoint when the job was stopped?",
    "Does its restart work?",
)
RULE = (
    "The score is a candidate's share of the exposed node-hours plus its share of the exposed "
    "GPU-hours. It is cut to a quarter if the program can checkpoint itself, to a quarter if it "
    "was interrupted only once, to a half if it spans nodes, and to a tenth if it looks "
    "interactive."
)


def candidates(
    history: History, interrupted: pl.DataFrame, alias: Aliases, most: int | None
) -> list[dict[str, Any]]:
    who = ["user", "application"]
    groups = (
        interrupted.sort("end", "number", "task", nulls_last=True)
        .group_by(who)
        .agg(
            pl.col("account", "example", "number", "task").last(),
            **exposed(history),
            interruptions=pl.len(),
            resubmitted=pl.col("how").count(),
            partitions=pl.col("partition").cast(pl.String).unique().sort(),
            program=pl.col("program").drop_nulls().last(),
            limit_seconds=pl.col("limit").quantile(0.5, "lower").cast(pl.Int64),
            timed_out_after_seconds=pl.col("elapsed").filter(pl.col("state") == "TIMEOUT").median(),
            usual_nodes=pl.col("nodes").quantile(0.5, "lower").cast(pl.Int64),
        )
        .with_columns(
            interactive=pl.col("application").cast(pl.String).str.contains(applications.INTERACTIVE)
        )
        .with_columns(score=_score())
        .sort("score", "interruptions", "number", "task", descending=[True, True, False, False])
    )
    groups = groups[:most]
    runs = history.runs.lazy().filter("started").join(groups.lazy(), who, "semi")
    counts = runs.group_by(who).agg(allocations=pl.len()).collect(engine="streaming")
    groups = groups.join(counts, who, maintain_order="left")
    return [_described(rank, row, alias) for rank, row in enumerate(groups.to_dicts(), 1)]


def _score() -> pl.Expr:
    def share(column: str) -> pl.Expr:
        return (pl.col(column) / pl.col(column).sum()).fill_nan(None)

    score = pl.coalesce(share("exposed_node_hours"), share("interruptions"))
    score += share("exposed_gpu_hours").fill_null(0)
    for applies, factor in (
        (pl.col("program").is_not_null(), 0.25),
        (pl.col("interruptions") == 1, 0.25),
        (pl.col("usual_nodes") > 1, 0.5),
        (pl.col("interactive"), 0.1),
    ):
        score *= pl.when(applies).then(factor).otherwise(1)
    return score


def _described(rank: int, row: dict[str, Any], alias: Aliases) -> dict[str, Any]:
    program = row.pop("program")
    row |= {kind: alias(kind, row[kind]) for kind in ("application", "user", "account")}
    row |= {
        "example": None if alias.hiding else row["example"],
        "job": job_ids.label(row.pop("number"), row.pop("task")),
        "partitions": [alias("partition", name) for name in row["partitions"] if name],
        "checkpoints_itself": program is not None,
        "program": None if alias.hiding else program,
    }
    return {"rank": rank, **row, "reason": " ".join(_reason(row)), "questions": list(QUESTIONS)}


def _reason(row: dict[str, Any]) -> Iterator[str]:
    after = row["timed_out_after_seconds"]
    limit = f" after {format_duration(after)}" if after else ""
    ends = [
        *([f"{row['timeouts']:,} timed out{limit}"] if row["timeouts"] else []),
        *([f"{row['preemptions']:,} preempted"] if row["preemptions"] else []),
    ]
    runs = f"{row['allocations']:,} run{'s' * (row['allocations'] > 1)}"
    again = f"; {row['resubmitted']:,} tried again" if row["resubmitted"] else ""
    yield f"Of {runs}, {' and '.join(ends)}{again}."
    if row["checkpoints_itself"]:
        yield f"{row['program'] or 'Its program'} can checkpoint itself: ask whether that is used."
    if row["interactive"]:
        yield "It looks interactive, and such sessions often just run out."
    if (row["usual_nodes"] or 0) > 1:
        yield f"It spans {row['usual_nodes']:,} nodes."
        yield "Reprise can freeze that over TCP, NCCL included, but not over InfiniBand."
