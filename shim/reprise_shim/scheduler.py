"""What the shim needs from whatever runs it. Nothing else asks which scheduler that is."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Allocation:
    """One run of one replica of a scheduler's job."""

    label: str
    """Short and readable, for default job names: `slurm-1234`, `slurm-1234_7`."""

    identity: str
    """The same across requeues, and never reused for another job."""

    attempt: int
    """How many times the scheduler has restarted it."""


class Scheduler(Protocol):
    """Each method has a time-out, and raises RepriseError if the scheduler does not answer."""

    poll_seconds: float
    """How often `seconds_left` may be asked."""

    def allocation(self) -> Allocation | None:
        """None outside a scheduler."""

    def seconds_left(self) -> float | None:
        """Until the allocation ends, as of now. None if it has no end."""

    def cancelled(self) -> bool:
        """Whether a person has ended the job, so that SIGTERM means stop and not checkpoint."""

    def check_requeueable(self) -> None:
        """Raise now what `requeue` would raise at the deadline."""

    def requeued(self, name: str) -> bool:
        """Whether Reprise requeued this allocation's job after a checkpoint of `name`."""

    def requeue(self, name: str) -> bool:
        """Ask for another allocation in which to continue `name`. Never revives a cancelled job.

        True if the scheduler will run the job again, and so is about to end this allocation.
        """


class NoScheduler:
    """A person at a shell."""

    poll_seconds = 3600.0

    def allocation(self) -> Allocation | None:
        return None

    def seconds_left(self) -> float | None:
        return None

    def cancelled(self) -> bool:
        return False

    def check_requeueable(self) -> None:
        pass

    def requeued(self, name: str) -> bool:
        return False

    def requeue(self, name: str) -> bool:
        return False
