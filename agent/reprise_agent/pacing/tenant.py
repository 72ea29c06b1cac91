"""One writer's part in sharing a store: a round of looking, publishing and choosing its rate.

It has no thread and no clock of its own, so a simulation runs the very same rounds.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from reprise_agent.pacing.board import Board
from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.paced import Meter
from reprise_agent.pacing.shares import shares
from reprise_proto.v1.pacing_pb2 import Lease

QUICK_SECONDS = 0.1
"""Between the looks of a writer that is being served, or is about to be."""
SLOW_SECONDS = 1.0
"""Between the others' looks, and between renewals."""
CROWD = 100
"""Beyond this many leases all periods stretch, so that the rate of requests stays the same."""

_LIFETIMES = 5
_WINDOW_SECONDS = 0.25
_STARVED_SECONDS = 300.0


@dataclass(frozen=True)
class Wish:
    need: Lease.Need.ValueType
    expected_bytes: int
    deadline: float = math.inf


class Grant(NamedTuple):
    rate: float
    pause: float
    """Until the next round."""
    served: bool


class Tenant:
    def __init__(self, board: Board, budget: Budget) -> None:
        self.writers = 1
        self._board = board
        self._budget = budget
        self._lease = Lease()
        self._rate = 0.0
        self._appetite = 0.0
        self._window: tuple[float, Meter] | None = None
        self._served_at: float | None = None
        self._waiting = True

    def round(self, now: float, wish: Wish, meter: Meter) -> Grant:
        view = self._board.look()
        stretch = max(1.0, len(view.others) / CROWD)
        wanted = self._wanted(now, wish, meter)
        wanted.lifetime = _LIFETIMES * SLOW_SECONDS * stretch
        last = self._lease
        more = wanted.need != last.need or wanted.appetite > last.appetite
        age = self._board.now() - last.stamp
        if more or wanted.appetite < last.appetite or age >= 0.95 * SLOW_SECONDS * stretch:
            self._board.publish(wanted)
            self._lease = wanted

        split = shares([self._lease, *view.others], self._budget.beside(view.strangers))
        self.writers, share = len(split), split[self._board.id]
        # Whoever must give way has not seen this lease yet.
        unheard = more and (len(split) > 1 or view.strangers > 0)
        self._rate = min(share.rate, self._rate or share.rate / 100) if unheard else share.rate
        self._waiting = share.wait > 0
        if not self._waiting or self._served_at is None:
            self._served_at = now
        pause = min(max(share.wait / 4, QUICK_SECONDS * stretch), SLOW_SECONDS * stretch)
        return Grant(self._rate, pause, not self._waiting)

    def _wanted(self, now: float, wish: Wish, meter: Meter) -> Lease:
        # Past its estimate, it is taken to be nearly done, and keeps its place.
        left = max(wish.expected_bytes - meter.moved, meter.moved // 50, 1)
        lease = Lease(need=wish.need, bytes_left=left, cap=self._budget.cap)
        lease.appetite = self._measured_appetite(now, meter)
        waited = 0 if self._served_at is None else now - self._served_at
        lease.starved = self._lease.starved or waited > _STARVED_SECONDS
        if wish.need == Lease.NEED_DEADLINE:
            lease.seconds_left = wish.deadline - now
            lease.claim = self._lease.claim or left / max(lease.seconds_left, QUICK_SECONDS)
        return lease

    def _measured_appetite(self, now: float, meter: Meter) -> float:
        """All it may have while pacing holds it back. Otherwise a little more than it uses."""
        since, then = self._window = self._window or (now, meter)
        passed, cap = now - since, self._budget.cap
        held = meter.held_seconds - then.held_seconds
        if self._waiting or held > max(passed, QUICK_SECONDS) / 4:
            self._appetite, self._window = cap, (now, meter)
        elif passed >= _WINDOW_SECONDS:
            used = (meter.moved - then.moved) / passed
            # In steps, since each change costs a renewal.
            steps = math.ceil(16 * 1.1 * used / cap)
            self._appetite, self._window = cap * min(steps / 16, 1), (now, meter)
        return self._appetite
