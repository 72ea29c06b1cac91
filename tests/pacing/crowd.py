"""Writers that run the product's own rounds against a store in memory, on a fake clock."""

import itertools
import math
from dataclasses import dataclass

from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.leaseholder import Leaseholder, Wish
from reprise_agent.pacing.paced import Meter
from reprise_proto.v1.pacing_pb2 import Lease

BUDGET = 100e6
KEY = bytes(range(32))
STEP = 0.025


@dataclass
class Writer:
    size: float
    deadline: float = math.inf
    start: float = 0.0
    owner: int = 1
    need: int = Lease.NEED_DEADLINE
    skew: float = 0.0
    speed: float = math.inf
    """What its node can deliver, which it does not know."""
    estimate: float = 1.0
    dies: float = math.inf
    key: bytes = KEY
    moved: float = 0.0
    held: float = 0.0
    rate: float = 0.0
    end: float = math.inf

    @property
    def in_time(self):
        return self.end <= self.deadline


class Crowd:
    location = "memory"

    def __init__(self, *, one_key=True):
        self.now, self.names, self.steps = 0.0, set(), []
        self._ids = itertools.count(1)
        self.budget = Budget(BUDGET, BUDGET, 16, one_key)

    def put(self, key, buffers):
        self.names.add(key)

    def list(self, folder):
        return sorted(self.names)

    def delete(self, key):
        self.names.discard(key)

    def lease_table(self, owner=1, skew=0.0, key=KEY):
        lease_table = LeaseTable(
            self, key, owner, clock=lambda: self.now, wall=lambda: 1e9 + self.now + skew
        )
        lease_table.id = next(self._ids)  # Ids break ties.
        return lease_table

    def run(self, *writers, until=math.inf):
        lives = [self._life(writer) for writer in writers]
        while lives and self.now < until:
            moved = {life: next(life, None) for life in lives}
            lives = [life for life in lives if moved[life] is not None]
            self.steps.append(sum(moved[life] for life in lives))
            self.now += STEP
        return self

    @property
    def peak(self):
        """In any two seconds, as a part of the budget."""
        count = round(2 / STEP)
        return max(sum(self.steps[n : n + count]) for n in range(len(self.steps))) / 2 / BUDGET

    @property
    def used(self):
        return sum(self.steps) / self.now / BUDGET

    def _life(self, writer):
        while self.now < writer.start:
            yield 0
        lease_table = self.lease_table(writer.owner, writer.skew, writer.key)
        leaseholder, wish = (
            Leaseholder(lease_table, self.budget),
            Wish(writer.need, int(writer.size * writer.estimate), writer.deadline),
        )
        next_look = self.now
        while writer.moved < writer.size:
            if self.now >= writer.dies:
                return
            if self.now >= next_look - 1e-9:
                grant = leaseholder.round(self.now, wish, Meter(int(writer.moved), writer.held))
                writer.rate, next_look = grant.rate, self.now + grant.pause
            step = min(writer.rate, writer.speed) * STEP
            writer.held += STEP * max(0, 1 - writer.rate / writer.speed)
            writer.moved += step
            yield step
        writer.end = self.now
        lease_table.withdraw()
