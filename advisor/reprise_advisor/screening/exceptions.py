"""Where the use of long QOS accumulates."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from reprise_advisor import long_qos, usage
from reprise_advisor.aliases import Aliases
from reprise_advisor.exports.history import History
from reprise_advisor.screening.exposure import LISTED


def exceptions(history: History, named: Sequence[str], alias: Aliases) -> dict[str, Any]:
    names = long_qos.long_qos(history.runs, named)
    runs = history.runs.filter("started", pl.col("qos").is_in(names))
    figures = {
        "allocations": pl.len(),
        "timeouts": usage.in_state("TIMEOUT").sum(),
        "node_hours": usage.NODE_HOURS.sum()
        if history.has(*usage.NEEDS["node_hours"])
        else pl.lit(None, pl.Float64),
        "longest_limit_seconds": pl.col("limit").max(),
    }

    def by(*kinds: str) -> list[dict[str, Any]]:
        ties = (pl.col(kind).cast(pl.String) for kind in kinds)
        groups = runs.group_by(kinds).agg(**figures)
        groups = groups.sort("node_hours", "allocations", *ties, descending=True)
        return [
            row | {kind: alias(kind, row[kind]) for kind in kinds}
            for row in groups[:LISTED].to_dicts()
        ]

    return {
        "rule": "The long QOS are those that --long-qos names." if named else long_qos.RULE,
        **runs.select(**figures).row(0, named=True),
        "qos": by("qos"),
        "users": by("user", "account", "qos"),
        "accounts": by("account"),
        "partitions": by("partition"),
    }
