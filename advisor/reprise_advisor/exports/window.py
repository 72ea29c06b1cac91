"""The period that an export covers, which the export itself does not say."""

from typing import NamedTuple

import polars as pl

from reprise_advisor.cells.moments import DAY, as_text

_GAP_DAYS = 7
_STRAY_SHARE = 0.02


class Window(NamedTuple):
    start: int
    end: int

    @property
    def days(self) -> float:
        return max(1, self.end - self.start) / DAY

    def holds(self) -> pl.Expr:
        """As sacct chooses: the jobs that ended after its start and came before its end."""
        outside = (pl.col("end") < self.start) | (pl.coalesce("submit", "start") > self.end)
        return ~outside.fill_null(False)

    def as_json(self) -> dict[str, object]:
        return {"start": as_text(self.start), "end": as_text(self.end), "days": self.days}


def window_of(runs: pl.DataFrame) -> Window | None:
    """The first end and the last submission bound it, unless there are only a few jobs."""
    ends, submits = runs["end"], runs["submit"].fill_null(runs["start"])
    last = _first(-submits)
    starts = [_first(ends), runs["start"].quantile(0.25, "lower")]
    stops = [None if last is None else -last, ends.quantile(0.75, "higher")]
    found = [[int(moment) for moment in each if moment is not None] for each in (starts, stops)]
    return Window(min(found[0]), max(found[1])) if all(found) else None


def _first(moments: pl.Series) -> int | None:
    """Strays aside: a few jobs, long before all the others, would stretch it and shrink rates."""
    moment, count = pl.col("moment"), pl.col("len")
    by_day = moments.drop_nulls().to_frame("moment").group_by(day=moment // DAY)
    days = by_day.agg(moment.min(), pl.len()).sort("day")
    few = count.cum_sum() - count <= count.sum() * _STRAY_SHARE
    begins = days.filter(few, pl.col("day").diff().fill_null(_GAP_DAYS + 1) > _GAP_DAYS)
    return begins[-1, "moment"] if begins.height else None
