"""What has been done to a job's CUDA processes, and how to take it back.

Undoing does not begin by asking for states, since queries can hang while any process is locked.
It restores and unlocks whatever may need it: in the wrong state both calls only return an error.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from reprise_agent.gpu.addresses import Ranges, guarded
from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.copying import Freeze, copying, on_gpu, states
from reprise_agent.gpu.driver import Code, CudaState, Driver, DriverReply, Patience
from reprise_agent.gpu.errors import WRECK_CURE, Wrecked
from reprise_core.linux.processes import Process, is_dying

_DID_NOTHING = "it reported success, and did nothing"
_NO_COPY = "its GPU memory did not come back from custom storage"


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
    thread: int = 0
    """Its restore thread."""
    ranges: Ranges = ()
    """Of its devices, where a thread may have mapped something since."""

    @property
    def alive(self) -> bool:
        return Process(self.pid, self.started).alive() and not is_dying(self.pid)


@dataclass
class GpuUndo:
    targets: list[Target] = field(default_factory=list)
    gpu_bytes: int = 0
    limits: dict[str, int] = field(default_factory=dict)
    """The former size of each raised memory limit, by its file."""
    gates: list[list[int]] = field(default_factory=list)
    """The pid and start time of each process whose NCCL calls may be held."""
    exported: list[int] = field(default_factory=list)
    """Those whose GPU memory is neither on a GPU nor in their RAM, whatever their state says."""

    def to_text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"targets": [Target(**target) for target in fields["targets"]]})


def resume_all(driver: Driver, freeze: Freeze, undo: GpuUndo, patience: Patience) -> None:
    """Leaves every process running, or raises Wrecked."""
    stuck = undo.targets
    reasons: dict[int, DriverReply] = {}
    # Unlocking some processes can be what lets the others answer, hence the second round.
    for _ in range(2):
        pids = [target.pid for target in stuck if target.alive]
        copied = [target for target in stuck if target.copied and target.pid in pids]
        restores = _restore(driver, freeze, copied, patience.to_copy(undo.gpu_bytes))
        pids = [pid for pid in pids if pid not in undo.exported]
        unlocks = driver.call("unlock", pids, Deadline(patience.query))
        doubtful = states(driver, pids, CudaState.RUNNING, Deadline(patience.query))
        absent = {target.pid for target in copied} - on_gpu(pids)
        stuck = [
            each
            for each in stuck
            if each.pid in absent
            or each.pid in undo.exported
            or (each.pid in doubtful and not _runs(each, unlocks[each.pid], doubtful[each.pid]))
        ]
        for pid, reply in (*restores.items(), *unlocks.items()):
            if not reply.ok:
                reasons.setdefault(pid, reply)
    for pid in undo.exported:
        said = f"{_NO_COPY} ({reasons[pid]})" if pid in reasons else _NO_COPY
        reasons[pid] = DriverReply(Code.NOT_CALLED, detail=said)
    if lost := [f"{t.label}: {reasons.get(t.pid, _DID_NOTHING)}" for t in stuck if t.alive]:
        raise Wrecked(f"the driver could not give the GPU back to {'; '.join(lost)}.", WRECK_CURE)


def _restore(
    driver: Driver, freeze: Freeze, targets: Sequence[Target], seconds: float
) -> dict[int, DriverReply]:
    if not targets:
        return {}
    threads = {target.pid: target.thread for target in targets}
    ranges = {target.pid: target.ranges for target in targets}
    labels = {target.pid: target.label for target in targets}

    def overrun(pid: int) -> Wrecked:
        return Wrecked(f"{labels[pid]} has mapped memory where its GPU was.", WRECK_CURE)

    with copying(freeze, threads, seconds) as (held, deadline), guarded(ranges, held, overrun):
        replies = driver.call("restore", [*threads], deadline)
        states(driver, {*threads} - on_gpu(threads), CudaState.LOCKED, deadline)  # Awaits its end.
        return replies


def _runs(target: Target, unlock: DriverReply, state: DriverReply) -> bool:
    # A lock that did not succeed leaves the process running. Silence is no reason to end the job.
    was_running = unlock.code == Code.ILLEGAL_STATE and not target.copied
    return not state.ok and (unlock.ok or was_running or not target.locked)
