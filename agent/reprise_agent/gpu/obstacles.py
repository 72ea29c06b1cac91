"""What the driver cannot checkpoint, recognised without asking it.

Asking is not safe: a checkpoint that fails half-way is not rolled back, and with live NCCL even a
query can hang.
"""

from collections.abc import Iterator, Sequence

from reprise_agent.gpu import allocation
from reprise_agent.gpu.holders import Holder, runs_nccl
from reprise_agent.gpu.inventory import Inventory, driver_branch
from reprise_proto.errors import RepriseError
from reprise_proto.units import format_size

OLDEST_DRIVER = 570

# A context maps 2 MiB of /dev/nvidia-uvm for itself. The margin is wide because a false alarm
# would block every checkpoint.
_UNIFIED_BYTES_PER_GPU = 8 << 20


def find_obstacles(
    inventory: Inventory, processes: Sequence[Holder], visible: str | None
) -> list[RepriseError]:
    """`processes` are those that have loaded CUDA; there are none early in a job."""
    found = [*_driver(inventory, processes), *_mig(inventory, processes, visible)]
    for process in processes:
        found += _of_process(inventory, process)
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
    if process.unified_bytes > contexts * _UNIFIED_BYTES_PER_GPU:
        yield RepriseError(
            f"{process} has {format_size(process.unified_bytes)} of managed (unified) memory, "
            "which the driver cannot checkpoint.",
            "Use cudaMalloc, not cudaMallocManaged: turn off paged optimizers in bitsandbytes, "
            "managed_memory in RAPIDS and TF_FORCE_UNIFIED_MEMORY in JAX and TensorFlow.",
        )
    if runs_nccl(process):
        yield RepriseError(
            f"{process} has a live NCCL communicator, which the driver cannot checkpoint.",
            "Use the gloo back end or a single process, or have the job save its own checkpoints.",
        )


def _subject(processes: Sequence[Holder]) -> str:
    return str(processes[0]) if processes else "the job"
