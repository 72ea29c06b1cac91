"""Whether a checkpoint's GPUs can be replaced by those of a new allocation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reprise_agent.compat.misfit import Misfit
from reprise_agent.gpu import allocation
from reprise_agent.gpu.inventory import Device, Inventory, driver_branch
from reprise_proto.units import format_size
from reprise_proto.v1.gpu_pb2 import GpuState

FIRST_TO_MOVE = 580


@dataclass(frozen=True)
class Offer:
    """What a node has for the job."""

    inventory: Inventory
    visible: str | None
    """The new allocation's CUDA_VISIBLE_DEVICES."""

    @property
    def own(self) -> Sequence[Device]:
        return allocation.allocated(self.inventory.devices, self.visible)


class GpuRule(NamedTuple):
    name: str
    differences: Callable[[GpuState, Offer], Iterator[str]]
    reason: str

    def misfits(self, state: GpuState, offer: Offer) -> list[Misfit]:
        return [Misfit(self.name, found, self.reason) for found in self.differences(state, offer)]


def _driver(state: GpuState, offer: Offer) -> Iterator[str]:
    here = offer.inventory.driver_version
    if state.cuda_pids and here != state.driver_version:
        yield f"it was made with driver {state.driver_version}, and this node has {here or 'none'}"


def _count(state: GpuState, offer: Offer) -> Iterator[str]:
    had = sum(gpu.allocated for gpu in state.gpus)
    if len(offer.own) < had:
        yield f"GPUs in its allocation: it had {had}, and now has {len(offer.own)}"


def _reach(state: GpuState, offer: Offer) -> Iterator[str]:
    here = len(offer.inventory.devices)
    if not any(_count(state, offer)) and here < len(state.gpus):
        yield f"GPUs that it can open: it had {len(state.gpus)}, and now has {here}"


def _model(state: GpuState, offer: Offer) -> Iterator[str]:
    for old, new in allocation.pair_own(state, offer.own):
        if old.model != new.model:
            yield f"it had an {old.model}, and {new.uuid} is an {new.model}"


def _memory(state: GpuState, offer: Offer) -> Iterator[str]:
    for old, new in allocation.pair_own(state, offer.own):
        if not new.mig and new.free_bytes < old.used_bytes:
            needed, free = format_size(old.used_bytes), format_size(new.free_bytes)
            yield f"it needs {needed} on {new.uuid}, which has {free} free"


def _mig(state: GpuState, offer: Offer) -> Iterator[str]:
    for _, new in allocation.pair_own(state, offer.own):
        if new.mig:
            yield f"{new.uuid} is in MIG mode"


def _move(state: GpuState, offer: Offer) -> Iterator[str]:
    version = offer.inventory.driver_version
    moves = allocation.device_map(state, offer.inventory.devices, offer.own)
    if moves and driver_branch(version) < FIRST_TO_MOVE:
        yield f"it was given other GPUs, and this node's driver is {version}"


def _numbering(state: GpuState, offer: Offer) -> Iterator[str]:
    if state.cuda_pids or offer.visible is None:
        return
    if not {*allocation.entries(state.visible_devices)} <= {*allocation.entries(offer.visible)}:
        yield (
            f"it remembers {allocation.VARIABLE}={state.visible_devices}, "
            f"and this allocation has {offer.visible or 'no GPU'}"
        )


_DRIVER = GpuRule(
    "gpu-driver",
    _driver,
    "The driver's library is part of the saved process, and works only with its own kernel module.",
)

RULES = (
    _DRIVER,
    GpuRule("gpu-count", _count, "Each of the job's GPUs needs one of its own to move to."),
    GpuRule(
        "gpu-reach",
        _reach,
        "The driver wants a new GPU for every one that the job could open, even unused.",
    ),
    GpuRule("gpu-model", _model, "The driver restores only onto the same type of chip."),
    GpuRule(
        "gpu-memory",
        _memory,
        "All of the job's GPU memory is put back at once, and running out spoils the process.",
    ),
    GpuRule("gpu-mig", _mig, "The driver cannot restore onto a GPU that is split by MIG."),
    GpuRule("gpu-move", _move, f"Drivers before {FIRST_TO_MOVE} restore only onto the same GPUs."),
    GpuRule(
        "gpu-numbering",
        _numbering,
        "The job has yet to start CUDA, and would then take a GPU that is not its own. "
        "With Slurm's ConstrainDevices=yes every allocation is numbered from 0.",
    ),
)


def gpu_misfits(state: GpuState, offer: Offer) -> list[Misfit]:
    return [misfit for rule in RULES for misfit in rule.misfits(state, offer)]


def gpu_warnings(state: GpuState, offer: Offer) -> list[str]:
    """What the user must know of a restore that fits. The driver moves only running processes."""
    if not state.cuda_pids:
        return []
    remembered = state.visible_devices or None
    reached = allocation.allocated(offer.inventory.devices, remembered)
    if any(device not in offer.own for device in reached):
        outcome = "can take a GPU that is not this job's"
    elif len(reached) < sum(gpu.allocated for gpu in state.gpus):
        outcome = "will not find the job's GPUs"
    else:
        return []
    had = f"{allocation.VARIABLE}={remembered}" if remembered else f"no {allocation.VARIABLE}"
    return [
        f"the job remembers {had}, and this allocation has {offer.visible or 'every GPU'}.\n"
        f"Its running CUDA processes were moved, but a new one that inherits this {outcome}.\n"
        "With Slurm's ConstrainDevices=yes every allocation is numbered from 0."
    ]


def stranded_by(state: GpuState, driver_version: str) -> list[Misfit]:
    """Why no node with this driver could restore the checkpoint, whatever its GPUs."""
    difference = f"it was made with driver {state.driver_version}, not {driver_version}"
    found = _DRIVER.misfits(state, Offer(Inventory(driver_version, []), None))
    return [Misfit(misfit.rule, difference, misfit.reason) for misfit in found]
