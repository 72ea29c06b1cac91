"""A large export: 90 days of 2,000 users. No row is a step, so every one has to be kept."""

import numpy as np
import polars as pl

USERS, DAYS, FIRST_DAY = 2000, 90, 1735689600
_BLOCK = 500_000
_STEMS = "train run sim md_gromacs align eval sweep_lr0.01_seed fit render tile scan opt".split()  # noqa: SIM905
_STATES = {
    "COMPLETED": 0.82,
    "FAILED": 0.08,
    "CANCELLED by 1000": 0.04,
    "TIMEOUT": 0.05,
    "PREEMPTED": 0.01,
}


def write(path, rows):
    random = np.random.default_rng(0)
    with open(path, "wb") as file:
        for first in range(0, rows, _BLOCK):
            block = _block(random, np.arange(first, min(rows, first + _BLOCK)), rows)
            block.write_csv(file, separator="|", include_header=not first, quote_style="never")


def _block(random, index, rows):
    size = len(index)
    user = (random.power(0.3, size) * USERS).astype(int)
    stem = (user + random.integers(0, 3, size)) % len(_STEMS)
    state = random.choice(len(_STATES), size, p=list(_STATES.values()))
    limit = np.array([3600, 4 * 3600, 86400, 7 * 86400])[user % 4]
    elapsed = np.minimum(limit, random.lognormal(5 + user % 5, 1.2).astype(int) + 1)
    submit = FIRST_DAY + index * (DAYS * 86400) // rows
    numbers = pl.DataFrame(
        {
            # One row in 200 is another run of the job before it.
            "id": 1_000_000 + index - (index % 200 == 1),
            "user": user,
            "stem": stem,
            "state": state,
            "limit": limit,
            "submit": submit,
            "elapsed": np.where(state == 3, limit + random.integers(0, 30, size), elapsed),
            "start": submit + random.exponential(1800, size).astype(int),
            "nodes": random.choice([1, 2, 4, 16], size, p=[0.9, 0.05, 0.04, 0.01]),
            "cpus": 2 ** random.integers(0, 7, size),
            "gpus": np.where(user % 3 == 0, 2 ** random.integers(0, 3, size), 0),
            "suffix": random.integers(0, 2000, size),
            "backfilled": random.random(size) < 0.4,
        }
    )
    again = pl.col("id") == pl.col("id").shift(1)
    numbers = numbers.with_columns(
        pl.when(again).then(pl.col(name).shift(1)).otherwise(name)
        for name in ("user", "stem", "suffix")
    )
    return numbers.select(**_cells())


def _cells():
    def stamp(seconds):
        return pl.from_epoch(seconds).dt.strftime("%Y-%m-%dT%H:%M:%S")

    def clock(seconds):
        days = (
            pl.when(seconds >= 86400).then(pl.format("{}-", seconds // 86400)).otherwise(pl.lit(""))
        )
        return days + pl.from_epoch(seconds).dt.strftime("%H:%M:%S")

    def pick(number, names):
        return number.replace_strict(dict(enumerate(names)))

    user, gpus = pl.col("user"), pl.col("gpus")
    gres = (
        pl.when(gpus > 0)
        .then(pl.format("gres/gpu:a100={},gres/gpu={},", gpus, gpus))
        .otherwise(pl.lit(""))
    )
    return {
        "JobID": pl.when(user % 7 == 0)
        .then(pl.format("{}_{}", "id", pl.col("suffix") % 100))
        .otherwise(pl.col("id").cast(pl.String)),
        "User": pl.format("user{}", user),
        "Account": pl.format("account{}", user // 10),
        "Partition": pl.format("part{}", user % 6),
        "QOS": pick(user % 4, ["normal", "normal", "normal", "long"]),
        "State": pick(pl.col("state"), _STATES),
        "Submit": stamp(pl.col("submit")),
        "Eligible": stamp(pl.col("submit")),
        "Start": stamp(pl.col("start")),
        "End": stamp(pl.col("start") + pl.col("elapsed")),
        "ElapsedRaw": pl.col("elapsed"),
        "Timelimit": clock(pl.col("limit")),
        "NNodes": pl.col("nodes"),
        "AllocTRES": pl.format(
            "billing={},cpu={},{}mem={}G,node={}", "cpus", "cpus", gres, pl.col("cpus") * 4, "nodes"
        ),
        "Flags": pick(pl.col("backfilled").cast(pl.Int64), ["SchedMain", "SchedBackfill"]),
        "JobName": pl.format("{}_{}", pick(pl.col("stem"), _STEMS), "suffix"),
    }
