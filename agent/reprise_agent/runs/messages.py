"""What a run's state machine is told, and what it asks to be done."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from reprise_agent.runs.observer import Ending
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1 import agent_pb2 as api
from reprise_proto.v1 import worker_pb2
from reprise_proto.v1.record_pb2 import CheckpointSummary

DEADLINES = ("deadline", "signal", "drain")
"""The reasons for a stop that must be done by a certain time."""
EVICTIONS = (*DEADLINES, "slice", "total-time", "preempted")
"""The reasons for a stop after which the job should be requeued."""

Source = Literal["deadline", "imposed_deadline", "pod_deadline"]
"""Of a deadline: the shim, a scheduler through the API, or the deletion of the pod."""
Answer = api.CheckpointResponse | api.RestoreResponse | api.ReleaseResponse | RepriseError


@dataclass(frozen=True)
class Stop:
    reason: str
    by: float = math.inf
    """When an eviction must be durable, on the monotonic clock."""

    @property
    def requeue(self) -> bool:
        return self.reason in EVICTIONS

    @staticmethod
    def merged(stops: Iterable["Stop"]) -> "Stop | None":
        """Any requeue wins, and the earliest deadline."""
        return min(stops, key=lambda stop: (not stop.requeue, stop.by), default=None)


# Requests. Each gets one Reply, and one that is repeated under its id is not carried out again.


@dataclass(frozen=True)
class Checkpoint:
    id: str
    reason: str
    stop: Stop | None = None
    follows: bool = False
    """It is to join the checkpoint that another part of the job has begun."""

    @property
    def urgent(self) -> bool:
        """No limit may cost a job its last checkpoint, or keep the other parts of one frozen."""
        return bool(self.stop) or self.follows or self.reason == "ahead"


@dataclass(frozen=True)
class Trial:
    """A dump that is thrown away. It waits for all other work."""

    id: str


@dataclass(frozen=True)
class Restore:
    id: str
    descriptors: Mapping[str, int]


@dataclass(frozen=True)
class Release:
    id: str
    told: api.ReleaseRequest


@dataclass(frozen=True)
class PeerLost:
    """It waits for the worker, since a stop that is under way ends the run in its own way."""

    id: str
    error: RepriseError


Request = Checkpoint | Trial | Restore | Release | PeerLost

# News.


@dataclass(frozen=True)
class Attached:
    init: Process


@dataclass(frozen=True)
class Adopted:
    """Another job's checkpoint has become this one's first."""

    checkpoint: CheckpointSummary


@dataclass(frozen=True)
class DeadlineChanged:
    source: Source
    at: float | None


@dataclass(frozen=True)
class Superseded:
    error: RepriseError


@dataclass(frozen=True)
class TakenOver:
    """By a new agent. `stop` is what the journal says to a worker of the old one."""

    stop: str


# What effects come back as.


@dataclass(frozen=True)
class SlotAnswered:
    id: str
    refusal: RepriseError | None = None


@dataclass(frozen=True)
class WorkerEnded:
    outcome: worker_pb2.Outcome
    unsettled: bool
    """The journal may hold a step to undo."""


@dataclass(frozen=True)
class Concluded:
    peer_loss: RepriseError | None = None
    lost_results: RepriseError | None = None


@dataclass(frozen=True)
class Recorded:
    error: RepriseError | None = None


Event = (
    Request
    | Attached
    | Adopted
    | DeadlineChanged
    | Superseded
    | TakenOver
    | SlotAnswered
    | WorkerEnded
    | Concluded
    | Recorded
)

# Effects that the supervisor has at once.


@dataclass(frozen=True)
class Reply:
    id: str
    answer: Answer


@dataclass(frozen=True)
class Publish:
    event: api.Event


@dataclass(frozen=True)
class Observe:
    entry: worker_pb2.Run
    """For an outcome, as it was before."""
    what: worker_pb2.Outcome | Ending


@dataclass(frozen=True)
class Kill:
    pass


# Effects that take time. Each comes back as one event, whatever happens to it.


@dataclass(frozen=True)
class AwaitSlot:
    request: Checkpoint


@dataclass(frozen=True)
class StartWorker:
    request: Checkpoint | Trial | Restore


@dataclass(frozen=True)
class AwaitWorker:
    """One that an earlier agent has left."""


@dataclass(frozen=True)
class Undo:
    pass


@dataclass(frozen=True)
class Conclude:
    """Find out whether an exit was the job's own, and whether its results are whole."""

    told: api.ReleaseRequest


@dataclass(frozen=True)
class Record:
    """The end, in the store. Without `told` the shim has yet to hear of it."""

    told: api.ReleaseRequest | None


Slow = AwaitSlot | StartWorker | AwaitWorker | Undo | Conclude | Record
Effect = Reply | Publish | Observe | Kill | Slow
