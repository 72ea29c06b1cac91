"""What else changed between the windows, and so could be the cause of a result."""

from collections.abc import Iterator, Sequence

import polars as pl

from reprise_advisor import usage
from reprise_advisor.aliases import Aliases
from reprise_advisor.cells.moments import DAY
from reprise_advisor.trial.side import Side
from reprise_proto.units import format_duration

_LOAD_CHANGE = 0.25
_LEAST_JOBS = 5
"""A limit that fewer jobs asked for may be one that an administrator gave them."""
_SHORT_DAYS = 14


def changes(
    before: Side, after: Side, partitions: Sequence[str], labels: Sequence[str], alias: Aliases
) -> list[str]:
    return [
        *_windows(before, after),
        *_partitions(before, after, partitions, alias),
        *_limits(before, after, alias),
        *_candidates(before, after, labels, alias),
    ]


def _windows(before: Side, after: Side) -> Iterator[str]:
    if after.window.end < before.window.start:
        yield "AFTER is earlier than BEFORE. Were the files named in the wrong order?"
    elif (
        shared := min(before.window.end, after.window.end)
        - max(before.window.start, after.window.start)
    ) > DAY:
        yield f"The windows overlap by {format_duration(shared)}, which hides some of any change."
    for name, side in (("BEFORE", before), ("AFTER", after)):
        if side.window.days < _SHORT_DAYS:
            span = format_duration(side.window.days * DAY)
            yield f"{name} covers only {span}, so its rates per 30 days are rough."
    if after.runs.height and not after.runs.select(usage.in_state("REQUEUED").any()).item():
        yield (
            "No candidate was requeued in AFTER, and Reprise continues a job by requeueing it. "
            "Either it was not used, or the export lacks --duplicates, and so hides all but the "
            "last run of each job and makes completion look quicker than it was."
        )


def _partitions(
    before: Side, after: Side, affected: Sequence[str], alias: Aliases
) -> Iterator[str]:
    if not (before.history.has("Partition") and after.history.has("Partition")):
        return
    old, new = (
        dict(
            side.history.runs.lazy()
            .filter("started")
            .group_by("partition")
            .agg(usage.NODE_HOURS.sum() / side.months)
            .collect()
            .iter_rows()
        )
        for side in (before, after)
    )
    for names, when in ((old.keys() - new, "BEFORE"), (new.keys() - old, "AFTER")):
        if names:
            shown = ", ".join(alias("partition", name) for name in sorted(names))
            yield f"The partitions changed: only {when} has jobs on {shown}."
    for name in affected:
        if (
            old.get(name)
            and name in new
            and abs(change := new[name] / old[name] - 1) > _LOAD_CHANGE
        ):
            yield (
                f"The load on partition {alias('partition', name)} changed by {change:+.0%}, "
                "which moves waits by itself."
            )


def _limits(before: Side, after: Side, alias: Aliases) -> Iterator[str]:
    """Accounting holds what jobs asked for, and the most that they ask for is usually the cap."""
    old, new = (
        side.history.runs.lazy()
        .filter("started", pl.col("limit").is_not_null())
        .group_by("partition", "qos", "limit")
        .len()
        .filter(pl.col("len") >= _LEAST_JOBS)
        .group_by(pl.col("partition", "qos").cast(pl.String))
        .agg(pl.col("limit").max())
        for side in (before, after)
    )
    both = old.join(new, ["partition", "qos"]).filter(pl.col("limit") != pl.col("limit_right"))
    for partition, qos, was, now in both.sort("partition", "qos").collect().iter_rows():
        where = f" on partition {alias('partition', partition)}" if partition else ""
        where += f" in QOS {alias('qos', qos)}" if qos else ""
        yield (
            f"The longest time limit in use{where} changed from {format_duration(was)} to "
            f"{format_duration(now)}."
        )


def _candidates(before: Side, after: Side, labels: Sequence[str], alias: Aliases) -> Iterator[str]:
    old, new = (
        side.runs.filter("started")
        .group_by("candidate")
        .agg(
            pl.col("limit").quantile(0.5, "lower"),
            pl.col("partition").cast(pl.String).mode().min(),
        )
        .rows_by_key("candidate", unique=True)
        for side in (before, after)
    )
    for index, label in enumerate(labels):
        if index not in old or index not in new:
            yield f"{label} has no jobs in {'BEFORE' if index not in old else 'AFTER'}."
            continue
        (was, left), (now, went) = old[index], new[index]
        if was and now and abs(now / was - 1) > _LOAD_CHANGE:
            yield (
                f"The usual time limit of {label} changed from {format_duration(was)} to "
                f"{format_duration(now)}."
            )
        if left and went and left != went:
            yield (
                f"{label} moved from partition {alias('partition', left)} to "
                f"{alias('partition', went)}."
            )
