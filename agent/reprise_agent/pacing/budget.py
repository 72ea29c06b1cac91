"""Which limits apply to a job in its store."""

import math
from dataclasses import dataclass

from reprise_proto.v1.pacing_pb2 import PacingPolicy, PacingSite

_MOST_KEYS = 8
"""Anyone can pose as a stranger, so strangers get no more than this allows."""


@dataclass(frozen=True)
class Budget:
    total: float
    """For all the store's writers. Infinite if there is none, as is the next."""
    cap: float
    usual_writers: int
    one_key: bool

    @classmethod
    def of(cls, store: str, policy: PacingPolicy, site: PacingSite) -> "Budget":
        """A job can ask for less than the site's budget, but cannot change it for the others."""
        asked = policy.store_bandwidth or math.inf
        sites = site.store_bandwidth if store.rstrip("/") == site.store.rstrip("/") else 0
        total = sites or asked
        cap = min(policy.max_bandwidth or math.inf, asked, total)
        return cls(total, cap, max(1, site.store_writers), site.one_key)

    @property
    def shared(self) -> bool:
        return self.total < math.inf

    def beside(self, strangers: int) -> float:
        """The part for the writers that have our key."""
        return self.total if self.one_key else self.total / min(1 + strangers, _MOST_KEYS)

    def blind_rate(self, writers_last_seen: int) -> float:
        """While the leases cannot be read or written."""
        return min(self.cap, self.total / max(self.usual_writers, writers_last_seen))
