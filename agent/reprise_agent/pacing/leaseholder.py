"""One writer's part in sharing a store: a round of looking, publishing and choosing its rate.

It has no thread and no clock of its own, so a simulation runs the very same rounds.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.paced import Meter
from reprise_agent.pacing.shares import Demand, shares
from reprise_proto.v1.pacing_pb2 import Lease

_CROWD = 100
_DOUBTING_ROUNDS = 3
"""Few, or anyone could hold a writer back by replaying old leases."""
_WINDOW_SECONDS = 0.25
_STARVED_SECONDS = 300.0


class Periods(NamedTuple):
    quick: float = 0.1
    """Between the looks of a writer that is being served, or is about to be."""
    slow: float = 1.0
    """Between the others' looks, and between renewals."""

    @classmethod
    def among(cls, leases: int) -> "Periods":
        """They stretch in a crowd, so that the store's rate of requests stays the same."""
        return cls(*(seconds * max(1.0, leases / _CROWD) for seconds in cls()))

    @property
    def lifetime(self) -> float:
        return 5 * self.slow

    def pause(self, wait: float) -> float:
        if 0 < wait < self.quick:  # To take over on time.
            return max(wait, self.quick / 3)
        return min(max(wait / 4, self.quick), self.slow)

    def renewal_due(self, age: float) -> bool:
        return age >= self.slow - self.quick / 2


@dataclass(frozen=True)
class Wish:
    need: Lease.Need.ValueType
    expected_bytes: int
    deadline: float = math.inf


class Grant(NamedTuple):
    rate: float
    pause: float
    """Until the next round."""
    wait: float
    """Until its turn. Infinite while the others may not have been heard."""


class Leaseholder:
    def __init__(self, lease_table: LeaseTable, budget: Budget) -> None:
        self.writers = 1
        self._lease_table = lease_table
        self._budget = budget
        self._lease = Lease()
        self._rate = 0.0
        self._appetite = 0.0
        self._window: tuple[float, Meter] | None = None
        self._served_at: float | None = None
        self._waiting = True
        self._rounds = 0
        self._overrun = False

    def round(self, now: float, wish: Wish, meter: Meter) -> Grant:
        view = self._lease_table.look()
        periods = Periods.among(len(view.others))
        overran_before = self._overrun
        self._overrun = meter.moved > wish.expected_bytes + self._budget.cap * periods.quick / 4
        wanted = self._wanted(now, wish, meter)
        wanted.lifetime = periods.lifetime
        last = self._lease
        more = wanted.need != last.need or wanted.appetite > last.appetite
        more |= self._overrun != overran_before
        age = self._lease_table.now() - last.stamp
        if more or self._misleads(wanted, periods) or periods.renewal_due(age):
            self._lease_table.publish(wanted)
            self._lease = wanted

        total = self._budget.beside(view.strangers)
        split = shares([self._lease, *view.others], total, self._lease_table.now())
        self.writers, share = len(split), split[self._lease_table.id]
        # Whoever must give way has not seen this lease yet.
        unheard = more and (len(split) > 1 or view.strangers > 0)
        self._rounds += 1
        unheard |= view.doubtful and self._rounds <= _DOUBTING_ROUNDS
        heard_of = self._rate if self._overrun == overran_before else 0
        self._rate = min(share.rate, heard_of or share.rate / 100) if unheard else share.rate
        self._waiting = share.wait > 0 or unheard
        if not self._waiting or self._served_at is None:
            self._served_at = now
        if unheard:
            return Grant(self._rate, periods.quick, math.inf)
        return Grant(self._rate, periods.pause(share.wait), share.wait)

    def _misleads(self, wanted: Lease, periods: Periods) -> bool:
        """Whether the others, going by the published lease, are far from the truth."""
        last = self._lease
        drift = abs(Demand.of(last, self._lease_table.now()).size - wanted.bytes_left)
        return (
            wanted.appetite < last.appetite
            or abs(wanted.rate - last.rate) > wanted.cap / 4
            or drift > wanted.cap * periods.quick / 2
        )

    def _wanted(self, now: float, wish: Wish, meter: Meter) -> Lease:
        # Past its estimate it keeps its place, but no longer foretells its end.
        left = max(wish.expected_bytes - meter.moved, 1)
        lease = Lease(need=wish.need, bytes_left=left, cap=self._budget.cap)
        lease.appetite = self._measured_appetite(now, meter)
        lease.rate = 0 if self._overrun else min(self._rate, lease.appetite)
        waited = 0 if self._served_at is None else now - self._served_at
        lease.starved = self._lease.starved or waited > _STARVED_SECONDS
        if wish.need == Lease.NEED_DEADLINE:
            lease.deadline = self._lease_table.shared(wish.deadline)
            lease.claim = self._lease.claim or left / max(wish.deadline - now, 0.1)
        return lease

    def _measured_appetite(self, now: float, meter: Meter) -> float:
        """All it may have while pacing holds it back. Otherwise a little more than it uses."""
        since, then = self._window = self._window or (now, meter)
        passed, cap = now - since, self._budget.cap
        held = meter.held_seconds - then.held_seconds
        if self._waiting or held > max(passed, Periods().quick) / 4:
            self._appetite, self._window = cap, (now, meter)
        elif passed >= _WINDOW_SECONDS:
            used = (meter.moved - then.moved) / passed
            # In steps, since each change costs a renewal.
            steps = math.ceil(16 * 1.1 * used / cap)
            self._appetite, self._window = cap * min(steps / 16, 1), (now, meter)
        return self._appetite
