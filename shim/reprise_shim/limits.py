"""When a job that could be requeued is not, so that a time limit still stops a runaway."""

from dataclasses import dataclass

from reprise_proto.units import format_duration
from reprise_proto.v1.scheduling_pb2 import Scheduling

MOST_MOVES = 5
_LEAST_WORK = 0.1
_MOST_OVERHEAD = 0.5


@dataclass(frozen=True)
class Slice:
    """One run, in seconds."""

    limit: float | None
    lasted: float
    worked: float
    """Without the start or restore, and the final checkpoint."""


def seconds_allowed(scheduling: Scheduling) -> float | None:
    """What the total time leaves for this slice."""
    if not scheduling.HasField("total_seconds"):
        return None
    return scheduling.total_seconds - scheduling.used_seconds


def why_last(scheduling: Scheduling, spent: Slice) -> str | None:
    allowed, overhead = seconds_allowed(scheduling), spent.lasted - spent.worked
    if allowed is not None and spent.lasted >= allowed:
        return f"it has used its --total-time of {format_duration(scheduling.total_seconds)}"
    if scheduling.scheduler and scheduling.slices > scheduling.most_requeues:
        return f"it has had its --max-requeues of {scheduling.most_requeues}"
    # Little work alone proves nothing: the job may have been preempted early.
    if (
        scheduling.scheduler
        and spent.limit
        and overhead > _MOST_OVERHEAD * spent.limit
        and spent.worked < _LEAST_WORK * max(spent.limit, spent.lasted)
    ):
        return (
            f"starting and saving it took {format_duration(overhead)} of a limit of "
            f"{format_duration(spent.limit)}, which left {format_duration(spent.worked)} for work"
        )
    return None
