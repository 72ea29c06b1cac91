"""Locking and checkpointing all of a job's CUDA processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from reprise_agent.gpu import allocation, room
from reprise_agent.gpu.census import Census
from reprise_agent.gpu.driver import Code, Driver, DriverReply, Patience
from reprise_agent.gpu.holders import Holder
from reprise_agent.gpu.inventory import Inventory
from reprise_agent.gpu.undo import GpuUndo, Target
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.gpu_pb2 import GpuState

Phase = Callable[[str], AbstractContextManager[None]]

_CURES: dict[int, str] = {
    Code.HUNG: "The driver hangs on jobs that use NCCL. Otherwise, check that nvidia-smi works.",
    Code.NOT_READY: "Its work on the GPU did not come to a pause. Kernels that never end, and "
    "collectives that wait for another process, cannot be checkpointed.",
    Code.NOT_SUPPORTED: "The driver cannot checkpoint managed memory or memory shared between "
    "processes (CUDA IPC).",
    Code.OUT_OF_MEMORY: "Ask for more host memory with --mem.",
}


@dataclass
class Suspension:
    state: GpuState
    criu_arguments: list[str] = field(default_factory=list)
    ended: bool = False

    def job_ended(self) -> None:
        """The job was killed after a committed dump, so there is nothing to resume."""
        self.ended = True


@dataclass
class Suspender:
    """Each step is written to `undo`, and that to the journal, before it is taken."""

    driver: Driver
    census: Census
    take_inventory: Callable[[], Inventory]
    undo: GpuUndo
    journal: Callable[[str], None]
    patience: Patience
    may_raise_memory: bool

    def suspend_all(self, phase: Phase, visible: str | None, state: GpuState) -> None:
        """Fills in `state`. A process that starts CUDA meanwhile gets a round of its own."""
        gpus_in_use: dict[str, int] = {}
        with phase("gpu-lock"):
            locked = self._lock_all()
        while locked:
            # Only now that they are locked can the processes no longer allocate.
            inventory = self.take_inventory()
            used = allocation.usage(inventory.devices, locked)
            self._make_room(locked, sum(used.values()))
            with phase("gpu-checkpoint"):
                self._checkpoint(locked)
            for uuid, size in used.items():
                gpus_in_use[uuid] = gpus_in_use.get(uuid, 0) + size
            state.cuda_pids.extend(process.inner_pid for process in locked)
            state.host_bytes += sum(used.values()) + sum(p.anonymous_bytes for p in locked)
            locked = self._lock_all()
        inventory = self.take_inventory()
        self.census.check_others(inventory)
        if state.cuda_pids:
            state.driver_version = inventory.driver_version
            state.gpus.extend(allocation.describe_gpus(inventory.devices, gpus_in_use, visible))

    def _lock_all(self) -> list[Holder]:
        locked = []
        while processes := self.census.newcomers():
            targets = [Target(process.pid, process.started, str(process)) for process in processes]
            self.undo.targets += targets
            self._record()
            replies = self.driver.call(
                "lock",
                [target.pid for target in targets],
                self.patience.lock + self.patience.query,
                lock_ms=max(1, round(self.patience.lock * 1000)),
            )
            for target in targets:
                target.locked = replies[target.pid].ok
            # One that ended by itself just now is no loss.
            _check("lock", [target for target in targets if target.alive], replies)
            locked += [process for process in processes if replies[process.pid].ok]
        return locked

    def _make_room(self, processes: Sequence[Holder], size: int) -> None:
        limits = room.limits_of(process.pid for process in processes)
        who = ", ".join(map(str, processes))
        needed = room.with_margin(size)
        if error := room.shortage(who, needed, limits, may_raise=self.may_raise_memory):
            raise error
        if room.shortage(who, needed, limits, may_raise=False):
            own = room.own_limits(limits)
            self.undo.limits = {str(limit.file): limit.size for limit in own} | self.undo.limits
            self._record()
            room.raise_limits(own, needed)
        self.undo.gpu_bytes += size

    def _checkpoint(self, processes: Sequence[Holder]) -> None:
        pids = [process.pid for process in processes]
        targets = [target for target in self.undo.targets if target.pid in pids]
        for target in targets:
            target.copied = True
        self._record()
        timeout = self.patience.to_copy(self.undo.gpu_bytes)
        _check("checkpoint", targets, self.driver.call("checkpoint", pids, timeout))

    def _record(self) -> None:
        self.journal(self.undo.to_text())


def _check(verb: str, targets: Sequence[Target], replies: Mapping[int, DriverReply]) -> None:
    if failed := [(each.label, replies[each.pid]) for each in targets if not replies[each.pid].ok]:
        code = failed[0][1].code
        late = code in (Code.HUNG, Code.NOT_READY)
        raise RepriseError(
            f"CUDA could not {verb} {'; '.join(f'{label}: {reply}' for label, reply in failed)}.",
            _CURES.get(code, "The kernel's log (dmesg) may say more."),
            Cause.DEADLINE_EXCEEDED if late else Cause.FAILED_PRECONDITION,
        )
