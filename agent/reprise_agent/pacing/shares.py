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

RELIABLE = 0.88
"""The part of the budget that can be counted on, after hand-overs and the trickle."""

_HANDOVER_SECONDS = 0.03

_TRICKLE = 0.02
"""Split among all users, so that no connection times out and nobody stands still."""


class Share(NamedTuple):
    rate: float
    wait: float
    """Seconds until the writers before it should be done. 0 once it is being served."""


class Demand(NamedTuple):
    """A lease, brought up to date."""

    seconds: float
    id: int
    owner: int
    size: float
    lease: Lease

    @classmethod
    def of(cls, lease: Lease, now: float) -> "Demand":
        # A stamp from before the shared clock jumped must not eat the deadline.
        age = min(max(0.0, now - lease.stamp), lease.lifetime)
        size = max(0.0, lease.bytes_left - lease.rate * age)
        return cls(
            lease.deadline - min(now, lease.stamp + lease.lifetime),
            lease.id,
            lease.owner,
            size,
            lease,
        )

    @property
    def cap(self) -> float:
        return self.lease.cap or math.inf

    @property
    def finishing(self) -> bool:
        return self.size < self.lease.rate * _HANDOVER_SECONDS

    def can_finish(self, budget: float) -> bool:
        return self.size <= min(budget, self.cap) * self.seconds


def shares(leases: Sequence[Lease], budget: float, now: float) -> dict[int, Share]:
    """By lease id. The rates add up to the budget, or to all that the writers can use.

    A writer that is about to finish is not counted, since the next would hear of its end too late.
    """
    demands = [Demand.of(lease, now) for lease in leases if lease.need != Lease.NEED_BOOKED]
    queue, hopeless = _queue(demands, budget)
    floors = _floors(queue, hopeless, budget)
    spare, ahead = budget - sum(floors.values()), 0.0
    split = {}
    for demand in (*queue, *hopeless):
        served, floor = spare > 1e-6 * budget, floors[demand.id]
        extra = max(0.0, min(spare, min(demand.lease.appetite, demand.cap) - floor))
        split[demand.id] = Share(floor + extra, 0.0 if served else max(ahead / budget, 1e-3))
        spare -= 0 if demand.finishing else extra
        ahead += demand.size
    return split


def _queue(demands: list[Demand], budget: float) -> tuple[list[Demand], list[Demand]]:
    """Those that can finish, in the order of service, and those that cannot even alone."""
    by_need = defaultdict(list)
    for demand in demands:
        by_need[demand.lease.need].append(demand)
    evictions = by_need.pop(Lease.NEED_DEADLINE, [])
    possible = sorted(demand for demand in evictions if demand.can_finish(budget))
    refused = _refused(possible, budget)
    queue = sorted(possible, key=lambda demand: demand.id in refused)
    for need in sorted(by_need):
        queue += _in_turns(by_need[need])
    return queue, _in_turns([demand for demand in evictions if not demand.can_finish(budget)])


def _refused(by_deadline: list[Demand], budget: float) -> set[int]:
    """Moore and Hodgson's algorithm, but it drops the greediest rather than the longest.

    Nobody is given up while there is a chance, except for a user who claims more than a fair
    share: that one may not use up the margin of a user who does not.
    """
    greed = _running_totals(by_deadline, lambda demand: demand.lease.claim)
    claims: dict[int, float] = defaultdict(float)
    for demand in by_deadline:
        claims[demand.owner] += demand.lease.claim
    greedy = {owner for owner, claim in claims.items() if claim > budget / len(claims)}

    admitted: list[tuple[float, Demand]] = []
    refused, total = set(), 0.0
    for demand in by_deadline:
        heapq.heappush(admitted, (-greed[demand.id], demand))
        total += demand.size
        while len(admitted) > 1:
            worst = admitted[0][1]
            guarded = worst.owner in greedy and demand.owner not in greedy
            if total <= (RELIABLE if guarded else 1) * budget * demand.seconds:
                break
            heapq.heappop(admitted)
            refused.add(worst.id)
            total -= worst.size
    return refused


def _in_turns(demands: list[Demand]) -> list[Demand]:
    """Shortest first, which frees the most jobs soonest, but with the users taking turns."""
    totals = _running_totals(demands, lambda demand: demand.size)
    return sorted(demands, key=lambda demand: (totals[demand.id], demand.id))


def _running_totals(demands: list[Demand], amount: Callable[[Demand], float]) -> dict[int, float]:
    """Each one's amount plus its owner's smaller ones: splitting a claim gains nothing."""
    by_owner: dict[int, float] = defaultdict(float)
    totals = {}
    for demand in sorted(demands, key=lambda demand: (amount(demand), demand.id)):
        by_owner[demand.owner] += amount(demand)
        totals[demand.id] = by_owner[demand.owner]
    return totals


def _floors(queue: list[Demand], hopeless: list[Demand], budget: float) -> dict[int, float]:
    """What is given whatever the order: the trickle, or half a fair share to a starved user."""
    counts = Counter(demand.owner for demand in (*queue, *hopeless))
    floors = {
        demand.id: min(demand.cap, _TRICKLE * budget / len(counts) / counts[demand.owner])
        for demand in (*queue, *hopeless)
    }
    for demand in {each.owner: each for each in reversed(queue) if each.lease.starved}.values():
        relief = min(budget / len(counts) / 2, demand.lease.appetite, demand.cap)
        floors[demand.id] = max(floors[demand.id], relief)
    return floors
