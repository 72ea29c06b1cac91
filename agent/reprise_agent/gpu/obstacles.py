"""What the driver cannot checkpoint, recognised without asking it.

Asking is not safe: a checkpoint that fails half-way is not rolled back, and with live NCCL even a
query can hang.
"""

from collections.abc import Iterator, Sequence

from reprise_agent.gpu import allocation
from reprise_agent.gpu.gate import Mode, find_gates
from reprise_agent.gpu.holders import Holder, runs_nccl
from reprise_agent.gpu.inventory import Inventory, driver_branch
from reprise_agent.gpu.sharing import shared_gpu
from reprise_proto.errors import RepriseError
from reprise_proto.units import format_size

OLDEST_DRIVER = 570

_UNIFIED_BYTES_PER_CONTEXT = 2 << 20
_MOST_RANKS: dict[int, int] = {Mode.UNPREPARED: 0, Mode.ONE_RANK: 1}
_OWN_CHECKPOINTS = "let the job save its own checkpoints, and use --notify to warn it in time"


def find_obstacles(
    inventory: Inventory, processes: Sequence[Holder], visible: str | None
) -> list[RepriseError]:
    """`processes` are those that have loaded CUDA; there are none early in a job."""
    found = [*_driver(inventory, processes), *_mig(inventory, processes, visible)]
    for process in processes:
        found += _of_process(inventory, process)
    if shared := shared_gpu(gate.read() for gate in find_gates(processes, inventory.devices)):
        found.append(shared)
    return found


def _driver(inventory: Inventory, processes: Sequence[Holder]) -> Iterator[RepriseError]:
    version = inventory.driver_version
    if processes and not version:
        # Going on would copy an unknown amount into RAM, and restore it onto the same GPUs.
        yield RepriseError(
            f"{_subject(processes)} uses CUDA, but Reprise cannot load NVML to see its GPUs.",
            "Set REPRISE_LD_LIBRARY_PATH, for the agent, to the folder of libnvidia-ml.so.1.",
        )
    if version and driver_branch(version) < OLDEST_DRIVER:
        yield RepriseError(
            f"{_subject(processes)} runs on NVIDIA driver {version}, which is too old to "
            "checkpoint it.",
            f"It needs driver {OLDEST_DRIVER}, and 580 to continue on other GPUs.",
        )


def _mig(
    inventory: Inventory, processes: Sequence[Holder], visible: str | None
) -> Iterator[RepriseError]:
    used = allocation.usage(inventory.devices, processes)
    own = allocation.allocated(inventory.devices, visible)
    if (
        "MIG-" in (visible or "")
        or any(device.mig and device.uuid in used for device in inventory.devices)
        or (own and all(device.mig for device in own))
    ):
        yield RepriseError(
            f"{_subject(processes)} has a MIG slice of a GPU, which the driver cannot checkpoint.",
            "Ask for a whole GPU.",
        )


def _of_process(inventory: Inventory, process: Holder) -> Iterator[RepriseError]:
    if any(process.pid in device.mps_clients for device in inventory.devices):
        yield RepriseError(
            f"{process} shares its GPU through MPS, which the driver cannot checkpoint.",
            "Ask for a GPU without MPS (--gres=gpu, not --gres=mps), and start no MPS daemon.",
        )
    contexts = max(1, sum(process.maps_gpu(device.minor) for device in inventory.devices))
    # Either sign alone could be a false alarm, which would block every checkpoint.
    if process.unified_apart and process.unified_bytes > contexts * _UNIFIED_BYTES_PER_CONTEXT:
        yield RepriseError(
            f"{process} has {format_size(process.unified_apart)} of managed (unified) memory, "
            "which the driver cannot checkpoint.",
            "Use cudaMalloc, not cudaMallocManaged: turn off paged optimizers in bitsandbytes, "
            "managed_memory in RAPIDS and TF_FORCE_UNIFIED_MEMORY in JAX and TensorFlow.",
        )
    theirs, ours = process.library_version, inventory.library_version
    if process.mapped_bytes and theirs and ours and theirs != ours:
        yield RepriseError(
            f"{process} uses libcuda {theirs}, and Reprise would call it with libcuda {ours}.",
            "Take NVIDIA's compatibility library out of the job's LD_LIBRARY_PATH, or put it into "
            "the agent's REPRISE_LD_LIBRARY_PATH.",
        )
    yield from _nccl(process)


def _nccl(process: Holder) -> Iterator[RepriseError]:
    if not process.gate and runs_nccl(process):
        yield RepriseError(
            f"{process} has a live NCCL communicator whose calls Reprise does not see.",
            "It sees them under a site agent on x86-64, in a program that links to NCCL as PyTorch "
            f"does, and not in JAX or a static copy. Otherwise {_OWN_CHECKPOINTS}.",
        )
    for gate in find_gates([process]):
        reading = gate.read()
        size = max((member.size for member in reading.members), default=0)
        if size > _MOST_RANKS.get(reading.mode, size):
            yield RepriseError(
                f"{process} has a live NCCL communicator of {size} rank{'s' * (size > 1)}, which "
                "is not set up to be saved.",
                "Start it with --nccl, or in a pod reprise.dev/nccl, and across nodes as parts. "
                f"NCCL then gives up InfiniBand, and before 2.29.7 NVLink. Or {_OWN_CHECKPOINTS}.",
            )
        elif gate.refused:
            yield RepriseError(
                f"{process} uses NCCL with {gate.refused}, which cannot be saved.",
                f"Turn that off, or {_OWN_CHECKPOINTS}.",
            )


def _subject(processes: Sequence[Holder]) -> str:
    return str(processes[0]) if processes else "the job"
