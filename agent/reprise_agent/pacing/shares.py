"""The split of a store's budget. Every writer derives the same one from the same leases.

Earliest deadline first is optimal while all deadlines can be met, and a disaster once they cannot:
each late writer makes the next one late. So deadlines are admitted first. When they conflict, the
user who claims the highest rate gives way, which also makes a false deadline cost only its owner.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from reprise_proto.v1.pacing_pb2 import Lease

RELIABLE = 0.9
"""The part of the budget that deadlines are admitted against. Hand-overs and the trickle take the
rest."""

_TRICKLE = 0.03
"""Split among all users, so that no connection times out and nobody stands still."""


class Share(NamedTuple):
    rate: float
    wait: float
    """Seconds until the writers before it should be done. 0 once it is being served."""


def shares(leases: Sequence[Lease], budget: float) -> dict[int, Share]:
    """By lease id. The rates add up to the budget, or to all that the writers can use."""
    now = max((lease.stamp for lease in leases), default=0.0)
    writers = [lease for lease in leases if lease.need != Lease.NEED_BOOKED]
    queue, hopeless = _queue(writers, now, budget)
    rates = _floors(queue, hopeless, budget)
    spare, ahead = budget - sum(rates.values()), 0.0
    split = {}
    for lease in (*queue, *hopeless):
        served = spare > 1e-6 * budget
        extra = max(0.0, min(spare, min(lease.appetite, _cap(lease)) - rates[lease.id]))
        split[lease.id] = Share(rates[lease.id] + extra, 0.0 if served else ahead / budget)
        spare -= extra
        ahead += lease.bytes_left
    return split


def seconds_left(lease: Lease, now: float) -> float:
    """A stamp from before the shared clock jumped must not eat the deadline."""
    return lease.seconds_left - min(now - lease.stamp, lease.lifetime)


def _queue(writers: list[Lease], now: float, budget: float) -> tuple[list[Lease], list[Lease]]:
    """Those that can finish, in the order of service, and those that cannot even alone."""
    by_need = defaultdict(list)
    for lease in writers:
        by_need[lease.need].append(lease)
    possible: list[Lease] = []
    hopeless: list[Lease] = []
    for lease in sorted(by_need.pop(Lease.NEED_DEADLINE, []), key=_by_deadline(now)):
        fits = lease.bytes_left <= min(budget, _cap(lease)) * seconds_left(lease, now)
        (possible if fits else hopeless).append(lease)
    refused = _refused(possible, now, budget)
    queue = sorted(possible, key=lambda lease: lease.id in refused)
    for need in sorted(by_need):
        queue += _in_turns(by_need[need])
    return queue, _in_turns(hopeless)


def _by_deadline(now: float) -> Callable[[Lease], tuple[float, int]]:
    return lambda lease: (seconds_left(lease, now), lease.id)


def _refused(by_deadline: list[Lease], now: float, budget: float) -> set[int]:
    """Moore and Hodgson's algorithm, but it drops the greediest rather than the longest."""
    greed = _running_totals(by_deadline, lambda lease: lease.claim)
    admitted: list[tuple[float, int, int]] = []
    refused, total = set(), 0
    for lease in by_deadline:
        heapq.heappush(admitted, (-greed[lease.id], lease.id, lease.bytes_left))
        total += lease.bytes_left
        while len(admitted) > 1 and total > RELIABLE * budget * seconds_left(lease, now):
            _, dropped, size = heapq.heappop(admitted)
            refused.add(dropped)
            total -= size
    return refused


def _in_turns(leases: list[Lease]) -> list[Lease]:
    """Shortest first, which frees the most jobs soonest, but with the users taking turns."""
    totals = _running_totals(leases, lambda lease: lease.bytes_left)
    return sorted(leases, key=lambda lease: (totals[lease.id], lease.id))


def _running_totals(leases: list[Lease], amount: Callable[[Lease], float]) -> dict[int, float]:
    """Each lease's amount plus its owner's smaller ones: splitting a claim gains nothing."""
    by_owner: dict[int, float] = defaultdict(float)
    totals = {}
    for lease in sorted(leases, key=lambda lease: (amount(lease), lease.id)):
        by_owner[lease.owner] += amount(lease)
        totals[lease.id] = by_owner[lease.owner]
    return totals


def _floors(queue: list[Lease], hopeless: list[Lease], budget: float) -> dict[int, float]:
    """What is given whatever the order: the trickle, or half a fair share to a starved user."""
    counts = Counter(lease.owner for lease in (*queue, *hopeless))
    floors = {
        lease.id: min(_cap(lease), _TRICKLE * budget / len(counts) / counts[lease.owner])
        for lease in (*queue, *hopeless)
    }
    for lease in {lease.owner: lease for lease in reversed(queue) if lease.starved}.values():
        relief = min(budget / len(counts) / 2, lease.appetite, _cap(lease))
        floors[lease.id] = max(floors[lease.id], relief)
    return floors


def _cap(lease: Lease) -> float:
    return lease.cap or math.inf
