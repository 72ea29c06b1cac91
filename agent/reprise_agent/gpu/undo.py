"""What has been done to a job's CUDA processes, and how to take it back.

Undoing does not begin by asking for states, since queries can hang while any process is locked.
It restores and unlocks whatever may need it: in the wrong state both calls only return an error.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Self

from reprise_agent.gpu.driver import Code, CudaState, Driver, DriverReply, Patience
from reprise_agent.gpu.errors import Wrecked
from reprise_agent.gpu.holders import is_ending
from reprise_core.linux.processes import Process


@dataclass
class Target:
    """A process that was asked to lock."""

    pid: int
    started: int
    label: str
    locked: bool = False
    """The driver said that it was."""
    copied: bool = False
    """It was asked to checkpoint too, whatever came of that."""

    @property
    def alive(self) -> bool:
        return Process(self.pid, self.started).alive() and not is_ending(self.pid)


@dataclass
class GpuUndo:
    targets: list[Target] = field(default_factory=list)
    gpu_bytes: int = 0
    limits: dict[str, int] = field(default_factory=dict)
    """The former size of each raised memory limit, by its file."""

    def to_text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        fields = json.loads(text)
        targets = [Target(**target) for target in fields["targets"]]
        return cls(targets, fields["gpu_bytes"], fields["limits"])


def resume_all(driver: Driver, undo: GpuUndo, patience: Patience) -> None:
    """Leaves every process running, or raises Wrecked."""
    stuck = undo.targets
    reasons: dict[int, DriverReply] = {}
    # Unlocking some processes can be what lets the others answer, hence the second round.
    for _ in range(2):
        stuck = [target for target in stuck if target.alive]
        copied = [target.pid for target in stuck if target.copied]
        restores = driver.call("restore", copied, patience.to_copy(undo.gpu_bytes))
        unlocks = driver.call("unlock", [target.pid for target in stuck], patience.query)
        stuck = [target for target in stuck if not _evidently_runs(target, unlocks[target.pid])]
        states = driver.call("state", [target.pid for target in stuck], patience.query)
        stuck = [target for target in stuck if not _runs(target, states[target.pid])]
        for pid, reply in (*restores.items(), *unlocks.items()):
            if not reply.ok:
                reasons.setdefault(pid, reply)
    if lost := [f"{target.label}: {reasons[target.pid]}" for target in stuck if target.alive]:
        raise Wrecked(
            f"the driver could not give the GPU back to {'; '.join(lost)}.",
            "The job cannot go on from here, only from its last checkpoint.",
        )


def _evidently_runs(target: Target, unlock: DriverReply) -> bool:
    return unlock.ok or (unlock.code == Code.ILLEGAL_STATE and not target.copied)


def _runs(target: Target, state: DriverReply) -> bool:
    # A lock that did not succeed leaves the process running. Silence is no reason to end the job.
    return state.value == CudaState.RUNNING if state.ok else not target.locked
