"""Telling a store's other writers of a last checkpoint that is to come, and hearing of theirs."""

from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.shares import RELIABLE, Demand
from reprise_core.timing import Booking
from reprise_proto.v1.pacing_pb2 import Lease

_LIFETIMES = 3
_SHORTEST_HORIZON = 600.0
_JOBS_FORESEEN = 2000


def horizon(size: int, budget: Budget) -> float:
    """How long before its deadline a job books. Every booking lengthens every listing."""
    return max(_SHORTEST_HORIZON, _JOBS_FORESEEN * size / budget.total)


def exchange(
    lease_table: LeaseTable, budget: Budget, now: float, deadline: float, size: int, renew_in: float
) -> tuple[Booking, list[Booking]]:
    """Publishes one booking. Returns it and the others', in seconds of the store's whole budget."""
    view = lease_table.look()
    lease_table.publish(
        Lease(
            need=Lease.NEED_BOOKED,
            bytes_left=size,
            deadline=lease_table.shared(deadline),
            lifetime=_LIFETIMES * renew_in + 5,
        )
    )
    rate = RELIABLE * budget.beside(view.strangers)
    evictions = (Lease.NEED_BOOKED, Lease.NEED_DEADLINE)
    demands = (
        Demand.of(lease, lease_table.now()) for lease in view.others if lease.need in evictions
    )
    # One that cannot finish will get no bandwidth, so there is no room to make for it.
    others = [
        Booking(now + d.seconds, d.size / rate) for d in demands if d.can_finish(budget.total)
    ]
    return Booking(deadline, size / rate), others
