"""What a run held, and what of that was exposed: held by a run that was cut off."""

import polars as pl

from reprise_advisor.cells.states import INTERRUPTED

NODE_HOURS = pl.col("elapsed").cast(pl.Float64) * pl.col("nodes") / 3600
GPU_HOURS = pl.col("elapsed").cast(pl.Float64) * pl.col("gpus") / 3600
HOURS = {"node_hours": NODE_HOURS, "gpu_hours": GPU_HOURS}
NEEDS = {"node_hours": ("Elapsed", "NNodes"), "gpu_hours": ("Elapsed", "AllocTRES")}

IS_INTERRUPTED = pl.col("started") & pl.col("state").is_in(INTERRUPTED)
WAIT = pl.col("start") - pl.col("ready")


def in_state(state: str) -> pl.Expr:
    return pl.col("started") & (pl.col("state") == state)
