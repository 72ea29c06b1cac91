"""How often an interrupted run was followed by another try."""

from typing import Any

import polars as pl

from reprise_advisor import chains, usage
from reprise_advisor.aliases import Aliases
from reprise_advisor.cells import job_ids
from reprise_advisor.exports.history import History

_READ = ("number", "task", "user", "application", "state", "started", "submit", "end")
_LONGEST = 10
_SHOWN_JOBS = 20


def resubmissions(
    history: History, interrupted: pl.DataFrame, links: pl.DataFrame, within: float, alias: Aliases
) -> dict[str, Any]:
    """`interrupted` says `how` each was followed."""
    members = chains.members(links)
    members = members.hstack(history.runs.select(_READ)[members["row"]])
    each = members.group_by("chain").agg(
        pl.col("user", "application").first(),
        runs=pl.len(),
        interruptions=usage.IS_INTERRUPTED.sum(),
        last_state=pl.col("state").last(),
        span_seconds=pl.col("end").max() - pl.col("submit").min(),
    )
    each = each.filter(pl.col("interruptions") > 0)
    longest = each.sort("runs", "span_seconds", "chain", descending=True, nulls_last=True)
    followed = interrupted["how"].count()
    window = history.window
    recent = pl.col("end") + within > (window.end if window else 0)
    return {
        "rule": chains.rule(within),
        "interrupted": interrupted.height,
        "resubmitted": followed,
        "share": followed / interrupted.height if interrupted.height else None,
        **{how: (interrupted["how"] == how).sum() for how in chains.HOW},
        "too_recent": interrupted.filter(pl.col("how").is_null(), recent).height,
        "chains": each.height,
        "completed_chains": (each["last_state"] == "COMPLETED").sum(),
        "lengths": each.group_by("runs").agg(chains=pl.len()).sort("runs").to_dicts(),
        "longest": [_described(chain, members, alias) for chain in longest[:_LONGEST].to_dicts()],
    }


def _described(chain: dict[str, Any], members: pl.DataFrame, alias: Aliases) -> dict[str, Any]:
    ids = members.filter(chain=chain.pop("chain"))["number", "task"].unique(maintain_order=True)
    return chain | {
        "user": alias("user", chain["user"]),
        "application": alias("application", chain["application"]),
        "jobs": [job_ids.label(*job) for job in ids[:_SHOWN_JOBS].drop_nulls().iter_rows()],
    }
