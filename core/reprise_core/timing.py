"""When to checkpoint. Times are seconds on any one clock."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_SAFETY = 1.5
_MARGIN_SECONDS = 2.0
"""For what no checkpoint's phases show: a worker's start, the commit, and the shim's exit."""
_SAME_TIME_SECONDS = 5.0
"""Schedulers report one end time differently to each job."""
_WORTH_PRE_COPY_SECONDS = 3.0
_REQUEUE_SECONDS = 10.0
"""The least lead under a scheduler, which must also be asked for the job's next run."""
_SLOWEST_STORE = 10e6


class Booking(NamedTuple):
    """A last checkpoint that is still to come."""

    deadline: float
    seconds: float


class Deadline(NamedTuple):
    at: float
    grace: float
    """The least lead."""
    began: float | None
    """Of the run, if its next one would get the same short time. A node's end is not like that."""


def queue_seconds(own: Booking, others: Iterable[Booking]) -> float:
    """How long before its deadline `own` must start, for all to be served earliest first.

    It makes room for those that are due later, and for those that are due while it writes. Those
    that are due sooner make room for it.
    """
    earliest = own.deadline - own.seconds - _SAME_TIME_SECONDS
    start, work = math.inf, 0.0
    for booking in sorted([own, *(other for other in others if other.deadline >= earliest)]):
        work += booking.seconds
        start = min(start, booking.deadline - work)
    return own.deadline - start


def padded(seconds: float) -> float:
    return _SAFETY * seconds


def needed_lead(setup: float, padded_transfer: float) -> float:
    return _MARGIN_SECONDS + padded(setup) + padded_transfer


def usual_lead(grace: float, size: int, *, measured: bool) -> float:
    """The least lead before a scheduler's deadline, where nobody has chosen a grace."""
    return min(grace, max(_REQUEUE_SECONDS, 0 if measured else size / _SLOWEST_STORE))


def latest_start(deadline: Deadline, needed: float) -> float:
    """A quarter of every run is left to the job, or a short limit would requeue it for ever."""
    if deadline.began is None:
        return deadline.at - max(needed, deadline.grace)
    length = max(0.0, deadline.at - deadline.began)
    lead = max(needed, min(deadline.grace, length / 2))
    return deadline.at - min(lead, 0.75 * length)


def pre_copy_start(began: float, stop: float, transfer: float, *, measured: bool) -> float:
    """When to upload a checkpoint so that the one at `stop` is only the difference. Maybe never.

    It is also the first measurement of an unknown store, and then leaves room for a slow one.
    """
    start = max(stop - transfer * (1.25 if measured else 5), began + (stop - began) / 4)
    worthwhile = transfer >= padded(_WORTH_PRE_COPY_SECONDS) and start + transfer / _SAFETY <= stop
    return start if worthwhile else math.inf


def daly_interval(cost: float, mtbf: float) -> float:
    """The work between checkpoints that loses least, by Daly's higher-order estimate (2006)."""
    if cost >= 2 * mtbf:
        return mtbf
    ratio = cost / (2 * mtbf)
    return math.sqrt(2 * cost * mtbf) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


def retry_delay(failures: int) -> float:
    """Each attempt freezes the job, so one that keeps failing is tried less and less."""
    return min(600.0, 2.0 ** min(failures, 10))
