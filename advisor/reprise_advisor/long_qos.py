"""Which QOS grant exceptions to the usual time limit. Accounting does not hold their settings."""

from collections.abc import Sequence

import polars as pl

_SUGGESTIVE = r"(?i)long|extend|except|week|month|unlimit|nolimit"
RULE = (
    "A QOS counts as long if its name says so, or if most of its jobs ask for more time than 99% "
    'of the jobs in the ordinary QOS, which is "normal" or else the one with the most users. '
    "--long-qos names them instead."
)


def long_qos(runs: pl.DataFrame, named: Sequence[str]) -> list[str]:
    qos = pl.col("qos").cast(pl.String)
    each = (
        runs.lazy()
        .group_by("qos")
        .agg(users=pl.col("user").n_unique(), jobs=pl.len(), usual=pl.col("limit").median())
        .with_columns(qos)
        .filter(qos != "")
        .sort(qos == "normal", "users", "jobs", "qos", descending=True)
        .collect()
    )
    if named or each.is_empty():
        return sorted(each.filter(qos.str.to_lowercase().is_in([n.lower() for n in named]))["qos"])
    ordinary = runs.select(
        pl.col("limit").filter(pl.col("qos") == each[0, "qos"]).quantile(0.99, "higher")
    )
    longer = pl.col("usual") > pl.lit(ordinary.item(), pl.Float64)
    return sorted(each.filter(qos.str.contains(_SUGGESTIVE) | longer)["qos"])
