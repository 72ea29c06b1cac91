"""CUDA's checkpoint calls, as both back ends offer them."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from reprise_agent.gpu.children import Deadline

Call = Literal["thread", "state", "lock", "checkpoint", "restore", "unlock"]


class CudaState(enum.IntEnum):
    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3
    CHECKPOINTING = 4
    RESTORING = 5


class Code(enum.IntEnum):
    """The results of cuda.h that these calls are known to give, and two that are ours."""

    HUNG = -1
    NOT_CALLED = -2
    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_CONTEXT = 201
    OPERATING_SYSTEM = 304
    ILLEGAL_STATE = 401
    NOT_READY = 600
    NOT_PERMITTED = 800
    NOT_SUPPORTED = 801


@dataclass(frozen=True)
class DriverReply:
    code: int
    value: int = 0
    """A CudaState, or a thread id."""
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.code == Code.SUCCESS

    def __str__(self) -> str:
        if self.code == Code.HUNG:
            return "the driver did not answer"
        if self.code == Code.NOT_CALLED:
            return self.detail
        name = next((f"_{code.name}" for code in Code if code == self.code), "")
        return f"CUDA_ERROR{name} ({self.code})"


@dataclass(frozen=True)
class Patience:
    """How many seconds each kind of call may take."""

    query: float = 30
    """Queries of a healthy process have been seen to take more than five."""
    lock: float = 30
    """A lock waits for the kernels that are running."""
    copy: float = 120
    copy_per_gigabyte: float = 2
    """Five times what an H100 needs. Both count from the last sign of progress."""
    start: float = 2
    """How long a process must keep the same devices before it is taken not to be in cuInit."""
    cut: float = 30
    """For NCCL's ranks to come to the same point, in all tries."""
    peers: float = 900
    """A communicator is resumed only when its last rank is, whose node may still be dumping."""

    def to_copy(self, size: int) -> float:
        return self.copy + self.copy_per_gigabyte * size / 1e9


class Driver(Protocol):
    queries_at_once: int
    """How many processes are best asked about together. A job may have dozens of workers."""

    def call(
        self,
        call: Call,
        pids: Iterable[int],
        deadline: Deadline,
        *,
        lock_ms: int = 0,
        moves: Mapping[str, str] | None = None,
    ) -> dict[int, DriverReply]:
        """Makes one call on every process at once, and kills those not done by the deadline.

        Each is begun before the next pid is taken. `lock_ms` is the driver's own time-out for a
        lock; `moves` is a restore's map of UUIDs.
        """
