"""Locking and checkpointing all of a job's CUDA processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from reprise_agent.gpu import allocation, room
from reprise_agent.gpu.addresses import Ranges, devices, exposed, occupied
from reprise_agent.gpu.census import Census
from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.copying import Freeze, copying, on_gpu, states
from reprise_agent.gpu.cut import Exchange, reach_cut
from reprise_agent.gpu.driver import Code, CudaState, Driver, DriverReply, Patience
from reprise_agent.gpu.gate import Gate, find_gates, suspend_communicators
from reprise_agent.gpu.holders import Holder, find_holders
from reprise_agent.gpu.inventory import Inventory
from reprise_agent.gpu.staging import stored_early
from reprise_agent.gpu.streams import Sink
from reprise_agent.gpu.undo import GpuUndo, Target
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.gpu_pb2 import GpuState

Phase = Callable[[str], AbstractContextManager[None]]

_CURES: dict[int, str] = {
    Code.HUNG: "Check that nvidia-smi works. NCCL that Reprise does not see can do this too.",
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
    freeze: Freeze
    sink: Sink | None
    in_ram: bool
    """That is where the driver puts GPU memory."""

    def hold_nccl(
        self, list_pids: Callable[[], list[int]], exchange: Exchange, inventory: Inventory
    ) -> None:
        def find() -> list[Gate]:
            gates = find_gates(find_holders(list_pids()), inventory.devices)
            known = ([gate.holder.pid, gate.holder.started] for gate in gates)
            if new := [process for process in known if process not in self.undo.gates]:
                self.undo.gates += new
                self._record()
            return gates

        suspend_communicators(reach_cut(find, exchange, self.patience.cut), self.patience.lock)

    def checkpoint_all(
        self, locked: list[Holder], phase: Phase, visible: str | None, state: GpuState
    ) -> None:
        """Fills in `state`. A process that starts CUDA meanwhile gets a round of its own."""
        gpus_in_use: dict[str, int] = {}
        while locked:
            # Only now that they are locked can the processes no longer allocate.
            inventory = self.take_inventory()
            used = allocation.usage(inventory.devices, locked)
            self._make_room(locked, staged := sum(used.values()) if self.in_ram else 0)
            self.undo.gpu_bytes += sum(used.values())
            with phase("gpu-checkpoint"):
                self._checkpoint(locked, state)
            for uuid, size in used.items():
                gpus_in_use[uuid] = gpus_in_use.get(uuid, 0) + size
            state.cuda_pids.extend(process.inner_pid for process in locked)
            state.host_bytes += staged + sum(p.resident_bytes for p in locked)
            locked = self.lock_all()
        inventory = self.take_inventory()
        for target in self.undo.targets:
            if any(target.pid in device.users for device in inventory.devices):
                raise _still_on_gpu(target)
        self.census.check_others(inventory)
        if state.cuda_pids:
            state.driver_version = inventory.driver_version
            state.gpus.extend(allocation.describe_gpus(inventory.devices, gpus_in_use, visible))

    def lock_all(self) -> list[Holder]:
        locked = []
        while processes := self.census.newcomers():
            threads = self.census.restore_threads
            targets = [Target(p.pid, p.started, str(p), thread=threads[p.pid]) for p in processes]
            targets = [target for target in targets if target.alive]
            self.undo.targets += targets
            self._record()
            replies = self.driver.call(
                "lock",
                [target.pid for target in targets],
                Deadline(self.patience.lock + self.patience.query),
                lock_ms=max(1, round(self.patience.lock * 1000)),
            )
            for target in targets:
                target.locked = replies[target.pid].ok
            for target in targets:
                if not (target.locked or target.alive):  # A lock can kill, and leave a launcher.
                    raise RepriseError(
                        f"{target.label} ended while CUDA was locking it: {replies[target.pid]}.",
                        "No checkpoint is taken of what is left, in case that was a crash.",
                    )
            _check("lock", targets, replies)
            locked += [process for process in processes if process.pid in replies]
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

    def _checkpoint(self, processes: Sequence[Holder], state: GpuState) -> None:
        pids = [process.pid for process in processes]
        targets = [target for target in self.undo.targets if target.pid in pids]
        threads = {target.pid: target.thread for target in targets}
        seconds = self.patience.to_copy(self.undo.gpu_bytes)
        with copying(self.freeze, threads, seconds) as (frozen, deadline):
            for target in targets:
                target.copied, target.ranges = True, devices(target.pid)
            self._record()
            with self._overlapping(processes) as staged:
                _check("checkpoint", targets, self.driver.call("checkpoint", pids, deadline))
            deadline.renew()
            for pid, mapped in staged.items() if frozen.held else ():  # Else it may be the job's.
                for start, end in mapped:
                    state.staged.add(pid=pid, start=start, end=end)
            doubtful = states(self.driver, pids, CudaState.CHECKPOINTED, deadline)
            for target in (each for each in targets if each.alive):
                if target.pid in doubtful or on_gpu([target.pid]):
                    raise _still_on_gpu(target)
            for target in targets:
                target.ranges = exposed(target.pid, target.ranges, frozen=frozen.held)
            self._record()
            if taken := [target for target in targets if occupied(target.pid, target.ranges)]:
                raise RepriseError(
                    f"{taken[0].label} mapped memory where its GPU had just been.",
                    "Its threads could not be kept frozen while the driver copied. Try again.",
                )
        inner_pids = {process.pid: process.inner_pid for process in processes}
        for target in targets:
            for start, end in target.ranges:
                state.exposed.add(pid=inner_pids[target.pid], start=start, end=end)

    def _overlapping(
        self, holders: Sequence[Holder]
    ) -> AbstractContextManager[Mapping[int, Ranges]]:
        if self.sink and self.in_ram and len(holders) > 1:
            return stored_early(holders, self.sink)
        return nullcontext({})

    def _record(self) -> None:
        self.journal(self.undo.to_text())


def _still_on_gpu(target: Target) -> RepriseError:
    return RepriseError(
        f"CUDA reported that it had checkpointed {target.label}, which is still on its GPU.",
        "Only CUDA's own state can be saved, and not that of Vulkan or OpenGL. Otherwise, the "
        "kernel's log (dmesg) may say more.",
    )


def _check(verb: str, targets: Sequence[Target], replies: Mapping[int, DriverReply]) -> None:
    if failed := [(each.label, replies[each.pid]) for each in targets if not replies[each.pid].ok]:
        code = failed[0][1].code
        late = code in (Code.HUNG, Code.NOT_READY)
        raise RepriseError(
            f"CUDA could not {verb} {'; '.join(f'{label}: {reply}' for label, reply in failed)}.",
            _CURES.get(code, "The kernel's log (dmesg) may say more."),
            Cause.DEADLINE_EXCEEDED if late else Cause.FAILED_PRECONDITION,
        )
