"""A 95% interval must hold the truth about 95 times in 100, also when jobs come in bursts."""

import numpy as np
import pytest

from reprise_advisor.trial import intervals
from reprise_advisor.trial.intervals import Resampler, Sample

TRIALS = 200


def rates(random, resampler, days):
    before, after = (random.lognormal(0, 1, random.poisson(span)) for span in (2 * days, days))
    old, new = resampler.rates(before, after, (2 * days, days))
    return intervals.ratio(new, old), 1


def by_day(random, days):
    """Each day is busy or quiet for all of its jobs."""
    day = np.repeat(np.arange(days), 8)
    return day, random.normal(0, 0.7, days)[day] + random.normal(0, 0.5, len(day))


def medians(random, resampler, days):
    estimates = []
    for factor in (1, 1.5):
        day, noise = by_day(random, days)
        true, watched = factor * np.exp(noise), random.exponential(8, len(day))
        estimates.append(
            resampler.quantile(Sample(day, np.minimum(true, watched)), true <= watched)
        )
    return intervals.ratio(*estimates[::-1]), 1.5


def shares(random, resampler, days):
    samples = (by_day(random, days) for _ in "ab")
    estimates = [resampler.share(Sample(day, (noise > 0) * 1.0)) for day, noise in samples]
    return intervals.difference(*estimates), 0


@pytest.mark.parametrize(
    ("trial", "days"),
    [
        *((trial, 6) for trial in (rates, medians, shares)),
        *(
            pytest.param(trial, days, marks=pytest.mark.slow)
            for trial in (rates, medians, shares)
            for days in (20, 90)
        ),
    ],
)
def test_coverage(trial, days):
    random, resampler = np.random.default_rng(1), Resampler()
    held = 0
    for _ in range(TRIALS):
        estimate, truth = trial(random, resampler, days)
        low, high = estimate.interval()
        held += low <= truth <= high
    print(held / TRIALS)
    assert held / TRIALS >= 0.92


def test_kaplan_meier_by_hand():
    # 4/5 are left after 1, and with two of them gone unseen, 2/5 after 4.
    sample = Sample(np.zeros(5, dtype=int), np.array([1.0, 2, 3, 4, 5]))
    assert Resampler().quantile(sample, np.array([True, False, False, True, True])).value == 4
    assert Resampler().quantile(sample, np.array([True, False, False, False, False])).value is None
