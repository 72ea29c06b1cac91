"""What is compared. Each measure gives a figure before, one after, and the change."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from reprise_advisor import usage
from reprise_advisor.cells.moments import DAY
from reprise_advisor.trial import intervals
from reprise_advisor.trial.intervals import Estimate, Resampler, Sample
from reprise_advisor.trial.side import Side

LEAST_CHAINS = 5
SHORT_WAIT = 300
"""Shorter waits count as this long, or 2 s becoming 4 s would be a doubling."""

_FEW_DAYS = f"the jobs began on fewer than {intervals.LEAST_BLOCKS} different days"


@dataclass
class Measure:
    before: float | None = None
    after: float | None = None
    change: Estimate | None = None
    """After over before, or for a share, after minus before."""
    doubt: str | None = None
    """Why it cannot be judged."""
    caveat: str | None = None
    """Why it cannot pass, though it can fail."""


class Measures:
    def __init__(self, before: Side, after: Side) -> None:
        self._sides = before, after
        self._resampler = Resampler()
        self._hidden_runs = None
        were_cut_off = before.runs.select(usage.IS_INTERRUPTED.any()).item()
        if were_cut_off and not after.history.runs.select(usage.in_state("REQUEUED").any()).item():
            self._hidden_runs = "AFTER has no requeued run, so it may lack --duplicates"

    def exposed(self, unit: str, runs: Sequence[pl.DataFrame]) -> Measure:
        """A batch is what one user's application submitted on one day, with its later tries."""
        hours = usage.HOURS[unit]
        began = pl.coalesce("submit", "start", "end")
        began = began.min().over("chain") if "chain" in runs[0] else began
        batches = [
            each.with_columns(day=began // DAY)
            .filter(usage.IS_INTERRUPTED)
            .group_by("user", "application", "day")
            .agg(size=hours.sum())["size"]
            for each in runs
        ]
        measure = self.rate(batches)
        if runs[1].is_empty():
            measure.doubt = "the candidates ran no jobs afterwards"
        elif (
            unit == "gpu_hours"
            and not measure.doubt
            and not self._sides[1].history.runs["gpus"].sum()
        ):
            measure = Measure(
                measure.before, doubt="AFTER shows no GPUs; see AccountingStorageTRES"
            )
        return measure

    def exposed_share(self, unit: str) -> float | None:
        """After over before, of the part of the candidates' hours that was exposed."""
        hours = usage.HOURS[unit]
        share = (hours.filter(usage.IS_INTERRUPTED).sum() / hours.sum()).fill_nan(None)
        before, after = (side.runs.select(share).item() for side in self._sides)
        return after / before if before and after is not None else None

    def rate(self, batches: Sequence[pl.Series]) -> Measure:
        sizes = [each.cast(pl.Float64).sort().to_numpy() for each in batches]
        spans = self._sides[0].months, self._sides[1].months
        before, after = self._resampler.rates(sizes[0], sizes[1], spans)
        doubt = None if before.value else "there were none before"
        return Measure(before.value, after.value, intervals.ratio(after, before), doubt)

    def completion(self, candidate: int | None) -> Measure:
        """Of work that completed or still may. What was given up has no time to completion."""
        live = [side.chains.filter(pl.col("completed") | pl.col("open")) for side in self._sides]
        if candidate is not None:
            live = [each.filter(candidate=candidate) for each in live]
        before, after = (
            self._resampler.quantile(_sample(each, "seconds"), each["completed"].to_numpy())
            for each in live
        )
        change = intervals.ratio(after.at_least(1), before.at_least(1))
        measure = Measure(before.value, after.value, change, _few_days(live), self._hidden_runs)
        if live[0]["completed"].sum() < LEAST_CHAINS:
            measure.doubt = f"fewer than {LEAST_CHAINS} chains completed before"
        return measure

    def overall_completion(self, each: Sequence[Measure]) -> Measure:
        """Averages the candidates' changes, since a pooled median moves with the mix of work."""
        usable, weights = [], []
        for index, own in enumerate(each):
            if not own.doubt:
                usable.append(own)
                counts = [side.chains.filter(candidate=index).height for side in self._sides]
                weights.append(1 / sum(1 / count for count in counts))
        if not usable:
            pooled = self.completion(None)
            days = intervals.LEAST_BLOCKS
            pooled.doubt = f"no candidate has enough chains on {days} days of each window"
            return pooled
        return Measure(
            intervals.typical([own.before for own in usable], weights),
            intervals.typical([own.after for own in usable], weights),
            intervals.geometric_mean([own.change for own in usable if own.change], weights),
            caveat=self._hidden_runs,
        )

    def completed_share(self) -> Measure:
        return self._share(
            [side.chains.filter(~pl.col("open")) for side in self._sides], "completed"
        )

    def wait(self, partitions: Sequence[str], share: float = 0.5) -> Measure:
        """A job that still waits has waited at least until the end of the window."""
        queues = [
            _queued(side, partitions)
            .select("started", "day", wait=usage.WAIT.fill_null(side.window.end - pl.col("ready")))
            .filter(pl.col("wait") >= 0)
            .collect()
            for side in self._sides
        ]
        before, after = (
            self._resampler.quantile(_sample(each, "wait"), each["started"].to_numpy(), share)
            for each in queues
        )
        change = intervals.ratio(after.at_least(SHORT_WAIT), before.at_least(SHORT_WAIT))
        return Measure(before.value, after.value, change, _few_days(queues))

    def backfilled_share(self, partitions: Sequence[str]) -> Measure:
        started = [
            _queued(side, partitions).filter("started").select("day", "backfilled").drop_nulls()
            for side in self._sides
        ]
        return self._share(pl.collect_all(started), "backfilled")

    def long_qos_jobs(self, names: Sequence[str]) -> Measure:
        """Jobs, not runs: a job that Reprise requeues was granted one exception."""
        return self.rate(
            [
                side.history.runs.filter("started", pl.col("qos").is_in(names))
                .sort("start")
                .filter(
                    pl.struct("number", "task").is_first_distinct() | pl.col("number").is_null()
                )
                .group_by("user", pl.coalesce("submit", "start") // DAY)
                .len()["len"]
                for side in self._sides
            ]
        )

    def _share(self, tables: Sequence[pl.DataFrame], column: str) -> Measure:
        before, after = (self._resampler.share(_sample(each, column)) for each in tables)
        change = intervals.difference(after, before)
        return Measure(before.value, after.value, change, _few_days(tables))


def _queued(side: Side, partitions: Sequence[str]) -> pl.LazyFrame:
    runs = side.history.runs.lazy().filter(pl.col("partition").is_in(partitions))
    return runs.with_columns(day=pl.coalesce("ready", "start") // DAY)


def _sample(table: pl.DataFrame, column: str) -> Sample:
    return Sample(table["day"].to_numpy(), table[column].to_numpy().astype(np.float64))


def _few_days(tables: Sequence[pl.DataFrame]) -> str | None:
    few = min(table["day"].n_unique() for table in tables) < intervals.LEAST_BLOCKS
    return _FEW_DAYS if few else None
