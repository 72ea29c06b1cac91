"""The GPU steps of a checkpoint and of a restore.

For a job that has not loaded CUDA they only read /proc: no process is started and none of
NVIDIA's libraries is imported.
"""

import contextlib
import importlib.util
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from reprise_agent.compat.misfit import Misfit, describe
from reprise_agent.gpu import allocation, leftovers, room
from reprise_agent.gpu.bindings import Bindings
from reprise_agent.gpu.callers import Callers
from reprise_agent.gpu.census import Census
from reprise_agent.gpu.children import Spawn
from reprise_agent.gpu.copying import Freeze
from reprise_agent.gpu.custom_storage import OLDEST_DRIVER, Exporting
from reprise_agent.gpu.cut import Exchange, alone
from reprise_agent.gpu.driver import Driver, Patience
from reprise_agent.gpu.environment import at_launch, remembered
from reprise_agent.gpu.gate import open_gates
from reprise_agent.gpu.holders import Holder, find_holders, with_cuda_loaded
from reprise_agent.gpu.inventory import Inventory, driver_branch, take_inventory
from reprise_agent.gpu.obstacles import find_obstacles
from reprise_agent.gpu.program import Program
from reprise_agent.gpu.restoration import Restoration
from reprise_agent.gpu.rules import Offer, gpu_misfits, gpu_warnings
from reprise_agent.gpu.streams import Sink
from reprise_agent.gpu.suspension import Phase, Suspender, Suspension
from reprise_agent.gpu.transfers import Transfer
from reprise_agent.gpu.undo import GpuUndo, resume_all
from reprise_agent.linux.freezer import frozen
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.gpu_pb2 import GpuState

_NO_GPUS = Inventory("", [])
_USUAL_PATIENCE = Patience()


class Gpus:
    """One job's GPUs. `program` is NVIDIA's cuda-checkpoint, if the site prefers it.

    With a `spool`, GPU memory goes to custom storage where the driver offers that.
    """

    def __init__(
        self,
        spawn: Spawn,
        program: Path | None,
        may_raise_memory: bool,
        patience: Patience = _USUAL_PATIENCE,
        spool: Path | None = None,
    ) -> None:
        self._spool = spool
        self._start = partial(Transfer, spawn, patience.copy)
        self._spawn = spawn
        self._program = program
        self._may_raise_memory = may_raise_memory
        self._patience = patience

    @contextlib.contextmanager
    def suspended(
        self,
        list_pids: Callable[[], list[int]],
        journal: Callable[[str], None],
        phase: Phase,
        environment: Mapping[str, str] | None = None,
        exchange: Exchange | None = None,
        freeze: Freeze = frozen,
        sink: Sink | None = None,
    ) -> Iterator[Suspension]:
        """Inside, the job is off its GPUs and CRIU can dump it. It must be unfrozen on leaving.

        `environment` is that of the present allocation. Without it the job's own is used, which
        after a restore may be out of date. `exchange` is for a part that `uses_nccl`.
        """
        pids = list_pids()
        visible = at_launch(pids) if environment is None else environment.get(allocation.VARIABLE)
        state = GpuState(visible_devices=remembered(pids))
        suspension = Suspension(state)
        holders = find_holders(pids)
        with Callers(self._spawn) as callers, contextlib.ExitStack() as stack:
            if (processes := with_cuda_loaded(holders)) or exchange:
                _refuse_obstacles(inventory := self._inventory(callers), processes, visible)
                driver, undo = self._driver(callers), GpuUndo()
                if spool := sink and self._custom_storage(inventory):
                    usage, mark = partial(self._usage, callers), _marker(undo, journal)
                    copies = stack.enter_context(contextlib.ExitStack())
                    driver = Exporting(driver, self._start, sink, state, spool, usage, mark, copies)
                stack.callback(lambda: self._undo(driver, freeze, undo, not suspension.ended))
                census = Census(driver, list_pids, self._patience)
                suspender = Suspender(
                    driver,
                    census,
                    lambda: self._inventory(callers),
                    undo,
                    journal,
                    self._patience,
                    self._may_raise_memory,
                    freeze,
                    sink,
                    in_ram=not spool,
                )
                if exchange or any(process.gate for process in processes):
                    with phase("gpu-nccl"):
                        suspender.hold_nccl(list_pids, exchange or alone, inventory)
                with phase("gpu-lock"):
                    locked = suspender.lock_all()
                    if exchange:  # A rank's last bytes may have yet to reach a peer's kernel.
                        exchange(b"")
                suspender.checkpoint_all(locked, phase, visible, state)
                holders = census.holders
            state.leftovers = bool(holders)
            suspension.criu_arguments = leftovers.dump_arguments(holders)
            with leftovers.blaming_latecomers(holders, list_pids):
                yield suspension

    def thaw(self, text: str, freeze: Freeze = frozen) -> None:
        """Undoes what a journal entry describes, however much of it was done. May raise Wrecked."""
        if text:
            with Callers(self._spawn) as callers:
                self._undo(self._driver(callers), freeze, GpuUndo.from_text(text), resume=True)

    def misfits(self, state: GpuState, environment: Mapping[str, str]) -> list[Misfit]:
        with Callers(self._spawn) as callers:
            return gpu_misfits(state, self._offer(callers, state, environment))

    @contextlib.contextmanager
    def restoring(
        self,
        state: GpuState,
        environment: Mapping[str, str],
        journal: Callable[[str], None] = lambda text: None,
    ) -> Iterator[Restoration]:
        """Wraps `criu restore`, after which the caller calls `resume`."""
        arguments = leftovers.restore_arguments() if state.leftovers else []
        with Callers(self._spawn) as callers:
            offer = self._offer(callers, state, environment)
            if misfits := gpu_misfits(state, offer):
                raise RepriseError(f"the job does not fit these GPUs:\n{describe(misfits)}")
            if not state.cuda_pids:
                yield Restoration(state, arguments, self._patience)
                return
            moves = allocation.device_map(state, offer.inventory.devices, offer.own)
            with self._room_to_restore(state, callers.pid, journal):
                start = self._start if state.exported else None
                driver, notices = self._driver(callers), gpu_warnings(state, offer)
                yield Restoration(state, arguments, self._patience, driver, moves, notices, start)

    def obstacles(self, pids: list[int]) -> list[RepriseError]:
        """What would break a checkpoint now. It asks NVML and /proc, never the job's processes."""
        visible = at_launch(pids)
        processes = with_cuda_loaded(find_holders(pids))
        if not processes and not allocation.entries(visible or ""):
            return []
        with Callers(self._spawn) as callers:
            try:
                inventory = self._inventory(callers)
                self._driver(callers)
            except RepriseError as error:
                return [error]
        found = find_obstacles(inventory, processes, visible)
        size = sum(allocation.usage(inventory.devices, processes).values())
        if size and not self._custom_storage(inventory):
            limits = room.limits_of(process.pid for process in processes)
            who, needed = str(processes[0]), room.with_margin(size)
            if shortage := room.shortage(who, needed, limits, may_raise=self._may_raise_memory):
                found.append(shortage)
        return found

    def memory_in_use(self, pids: list[int]) -> int:
        """The bytes on GPUs, which a checkpoint must copy out and which add to its size."""
        if not (processes := with_cuda_loaded(find_holders(pids))):
            return 0
        with Callers(self._spawn) as callers:
            return sum(allocation.usage(self._inventory(callers).devices, processes).values())

    def _custom_storage(self, inventory: Inventory) -> Path | None:
        return self._spool if driver_branch(inventory.driver_version) >= OLDEST_DRIVER else None

    def _usage(self, callers: Callers, pids: list[int]) -> dict[int, dict[str, int]]:
        devices = self._inventory(callers).devices
        return {holder.pid: allocation.usage(devices, [holder]) for holder in find_holders(pids)}

    def _undo(self, driver: Driver, freeze: Freeze, undo: GpuUndo, resume: bool) -> None:
        try:
            if resume:
                resume_all(driver, freeze, undo, self._patience)
                held = [pid for pid, started in undo.gates if Process(pid, started).alive()]
                open_gates(held, self._patience.peers)
        finally:
            _lower(undo.limits)

    @contextlib.contextmanager
    def _room_to_restore(
        self, state: GpuState, member: int, journal: Callable[[str], None]
    ) -> Iterator[None]:
        """CRIU brings the GPU memory back into host memory, where it stays until `resume`."""
        limits = room.limits_of([member])
        may_raise = self._may_raise_memory
        # No margin here, so that a limit which had room for the checkpoint has room to restore it.
        if error := room.shortage("the job", state.host_bytes, limits, may_raise=may_raise):
            raise error
        own = room.own_limits(limits) if may_raise else []
        undo = GpuUndo(limits={str(limit.file): limit.size for limit in own})
        journal(undo.to_text())
        on_gpus = sum(gpu.used_bytes for gpu in state.gpus)
        try:
            room.raise_limits(own, room.with_margin(0 if state.exported else on_gpus))
            yield
        finally:
            _lower(undo.limits)

    def _offer(self, callers: Callers, state: GpuState, environment: Mapping[str, str]) -> Offer:
        inventory = self._inventory(callers) if state.cuda_pids else _NO_GPUS
        return Offer(inventory, environment.get(allocation.VARIABLE))

    def _inventory(self, callers: Callers) -> Inventory:
        return take_inventory(callers, self._patience.query)

    def _driver(self, callers: Callers) -> Driver:
        if self._program:
            if not os.access(self._program, os.X_OK):
                raise RepriseError(
                    f"cuda-checkpoint is set to {self._program}, which is not a program.",
                    "Correct the setting, or remove it to use the driver's own interface.",
                )
            return Program(self._spawn, self._program)
        if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
            return Bindings(callers)
        if found := shutil.which("cuda-checkpoint"):
            return Program(self._spawn, Path(found).absolute())
        raise RepriseError(
            "the job uses a GPU, and Reprise has neither cuda-bindings nor cuda-checkpoint.",
            "Install Reprise as reprise-agent[gpu].",
        )


def uses_nccl(pids: list[int]) -> bool:
    return any(holder.gate for holder in find_holders(pids))


def _refuse_obstacles(
    inventory: Inventory, processes: Sequence[Holder], visible: str | None
) -> None:
    if found := find_obstacles(inventory, processes, visible):
        raise found[0]
    for process in processes:
        if process.stopped:
            raise RepriseError(
                f"{process} is stopped, and must itself copy its GPU memory.",
                f"Continue it first: kill -CONT {process.pid}",
            )


def _marker(undo: GpuUndo, journal: Callable[[str], None]) -> Callable[[int, bool], None]:
    lock = threading.Lock()

    def mark(pid: int, exported: bool) -> None:
        with lock:
            undo.exported = [each for each in undo.exported if each != pid] + [pid] * exported
            journal(undo.to_text())

    return mark


def _lower(limits: Mapping[str, int]) -> None:
    # Processes that were just killed take a moment to give their memory back.
    deadline = time.monotonic() + 5
    while (left := room.lower_limits(limits)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if left:
        import structlog  # It would take a quarter of the time in which a worker loads.

        structlog.get_logger().warning("memory limits stay raised", former=left)
