"""Estimates with 95% intervals. The draws are seeded, so the same input gives the same verdict.

Jobs are not independent: a sweep times out all at once, and a busy day makes every job wait.
Treating 1,000 array tasks as 1,000 observations would give a confident verdict on one event. So
sums are taken to vary by whole batches, and medians and shares by whole days.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

LEAST_BLOCKS = 5

_DRAWS = 1000
_GRID = 400


@dataclass
class Estimate:
    """A figure, and draws of what it might as well have been.

    Each draw is a range, because of a median that has not been reached only the least is known.
    """

    value: float | None
    least: Floats
    most: Floats

    @classmethod
    def unsure(cls, value: float | None) -> "Estimate":
        return cls(value, np.zeros(_DRAWS), np.full(_DRAWS, math.inf))

    def interval(self) -> tuple[float, float]:
        low = np.quantile(self.least, 0.025, method="lower")
        return float(low), float(np.quantile(self.most, 0.975, method="higher"))

    def at_least(self, floor: float) -> "Estimate":
        value = None if self.value is None else max(self.value, floor)
        return Estimate(value, np.maximum(self.least, floor), np.maximum(self.most, floor))


class Sample(NamedTuple):
    day: NDArray[np.int64]
    value: Floats


def ratio(after: Estimate, before: Estimate) -> Estimate:
    value = after.value / before.value if before.value and after.value is not None else None
    with np.errstate(divide="ignore", invalid="ignore"):
        least, most = after.least / before.most, after.most / before.least
    return Estimate(
        value, np.where(np.isnan(least), 0, least), np.where(np.isnan(most), math.inf, most)
    )


def difference(after: Estimate, before: Estimate) -> Estimate:
    value = None if after.value is None or before.value is None else after.value - before.value
    return Estimate(value, after.least - before.most, after.most - before.least)


def geometric_mean(ratios: list[Estimate], weights: list[float]) -> Estimate:
    least, most = (np.array([getattr(r, end) for r in ratios]) for end in ("least", "most"))
    value = typical([each.value for each in ratios], weights)
    return Estimate(value, _mean_of_logs(least, weights), _mean_of_logs(most, weights))


def typical(values: list[float | None], weights: list[float]) -> float | None:
    return None if None in values else float(_mean_of_logs(np.array(values), weights))


def _mean_of_logs(values: Floats, weights: list[float]) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(np.exp(np.average(np.log(values), axis=0, weights=weights)))


class Resampler:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def rates(self, before: Floats, after: Floats, spans: tuple[float, float]) -> list[Estimate]:
        """Of two sums of batches, each over its span, by Fay and Feuer's gamma intervals.

        The upper end allows for one more batch than was seen, so that none seen is not certainty.
        """
        both = np.concatenate([before, after])
        another = float((both**2).sum() / both.sum()) if both.sum() else 1.0
        estimates = []
        for batches, span in zip((before, after), spans, strict=True):
            total, variance = float(batches.sum()), float((batches**2).sum())
            least = self._gamma(total, variance)
            most = self._gamma(total + another, variance + another**2)
            estimates.append(Estimate(total / span, least / span, most / span))
        return estimates

    def share(self, sample: Sample) -> Estimate:
        """Of the values that are 1."""
        if not len(sample.value):
            return Estimate.unsure(None)
        value = float(sample.value.mean())
        blocks, weights = self._blocks(sample.day)
        if weights is None:
            return Estimate.unsure(value)
        hits, counts = weights @ np.bincount(blocks, sample.value), weights @ np.bincount(blocks)
        # Resampling sees no spread in "all 12 of 12", so one more case could have gone either way.
        another = self._random.exponential(size=_DRAWS)
        return Estimate(value, hits / (counts + another), (hits + another) / (counts + another))

    def quantile(self, sample: Sample, ended: NDArray[np.bool_], share: float = 0.5) -> Estimate:
        """By Kaplan and Meier: a duration that has not `ended` is known to be at least that."""
        durations = sample.value
        if not len(durations):
            return Estimate.unsure(None)
        grid, places = np.unique(durations, return_inverse=True)
        exact = _reached(np.bincount(places, ended)[None], np.bincount(places)[None], share)[0]
        value = float(grid[exact]) if exact < len(grid) else None
        blocks, weights = self._blocks(sample.day)
        if weights is None:
            return Estimate.unsure(value)
        if len(grid) > _GRID:
            grid = np.unique(np.quantile(durations, np.linspace(0, 1, _GRID), method="lower"))
            below, places = np.append(grid[0], grid[:-1]), np.searchsorted(grid, durations)
        else:
            below = grid
        shape = weights.shape[1], len(grid)
        events, exits = (
            weights
            @ np.bincount(blocks * len(grid) + places, kind, math.prod(shape)).reshape(shape)
            for kind in (ended, None)
        )
        draws = _reached(events, exits, share)
        return Estimate(value, np.append(below, grid[-1])[draws], np.append(grid, math.inf)[draws])

    def _gamma(self, mean: float, variance: float) -> Floats:
        if not mean:
            return np.zeros(_DRAWS)
        return self._random.gamma(mean**2 / variance, variance / mean, _DRAWS)

    def _blocks(self, days: NDArray[np.int64]) -> tuple[NDArray[np.intp], Floats | None]:
        """Runs of days, and random weights for them. None if there are too few to vary."""
        seen, places = np.unique(days, return_inverse=True)
        blocks = places // max(1, int((len(seen) / 3) ** (1 / 3)))
        count = int(blocks.max()) + 1
        if count < LEAST_BLOCKS:
            return blocks, None
        # With few blocks plain resampling is too sure of itself. Wilder weights widen the
        # interval about as Student's t does.
        variance = (count + 1) / (count - 4)
        return blocks, self._random.gamma(1 / variance, variance, (_DRAWS, count))


def _reached(
    events: NDArray[np.generic], exits: NDArray[np.generic], share: float
) -> NDArray[np.intp]:
    """For each row, the first column by which that share has ended."""
    at_risk = np.cumsum(exits[:, ::-1], axis=1)[:, ::-1]
    surviving = np.cumprod(1 - events / np.maximum(at_risk, 1e-300), axis=1)
    return np.asarray((surviving > 1 - share + 1e-9).sum(axis=1))
