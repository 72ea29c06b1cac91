"""Which GPUs are a job's own, and which new GPU takes the place of each old one."""

from collections.abc import Mapping, Sequence

from reprise_agent.gpu.holders import Holder
from reprise_agent.gpu.inventory import Device
from reprise_proto.v1.gpu_pb2 import Gpu, GpuState

VARIABLE = "CUDA_VISIBLE_DEVICES"


def entries(visible: str) -> list[str]:
    """The indices and UUIDs in CUDA_VISIBLE_DEVICES. Like CUDA, it stops at anything else."""
    found = []
    for entry in map(str.strip, visible.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        found.append(entry)
    return found


def allocated(devices: Sequence[Device], visible: str | None) -> list[Device]:
    """The GPUs that CUDA_VISIBLE_DEVICES selects, in its order; all of them if it is unset."""
    if visible is None:
        return list(devices)
    chosen: list[Device] = []
    for entry in entries(visible):
        matches = [
            device
            for index, device in enumerate(devices)
            if entry == str(index) or device.uuid.startswith(entry)
        ]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def usage(devices: Sequence[Device], processes: Sequence[Holder]) -> dict[str, int]:
    """Bytes by UUID, for each GPU on which these processes have a context."""
    pids = {process.pid for process in processes}
    used = {}
    for device in devices:
        if own := sum(size for pid, size in device.users.items() if pid in pids):
            used[device.uuid] = own
        elif any(process.maps_gpu(device.minor) and process.unified_bytes for process in processes):
            # NVML gives the host's pids, which mean nothing in a container. Err on the high side.
            used[device.uuid] = sum(device.users.values()) or (
                device.memory_bytes - device.free_bytes
            )
    return used


def describe_gpus(
    devices: Sequence[Device], used: Mapping[str, int], visible: str | None
) -> list[Gpu]:
    """Every GPU that the job can open, its own first."""
    own = allocated(devices, visible)
    if not used.keys() <= {device.uuid for device in own}:
        # The variable is that of an earlier allocation, or the job has overridden it.
        own = [device for device in devices if device.uuid in used]
    return [
        Gpu(
            uuid=device.uuid,
            model=device.model,
            memory_bytes=device.memory_bytes,
            mig=device.mig,
            minor=device.minor,
            used=device.uuid in used,
            used_bytes=used.get(device.uuid, 0),
            allocated=device in own,
        )
        for device in (*own, *(device for device in devices if device not in own))
    ]


def pair_own(state: GpuState, own: Sequence[Device]) -> list[tuple[Gpu, Device]]:
    """Each GPU of the old allocation with one of the new, as far as the new ones go."""
    return _pair([gpu for gpu in state.gpus if gpu.allocated], own)


def device_map(state: GpuState, devices: Sequence[Device], own: Sequence[Device]) -> dict[str, str]:
    """Old UUID to new, for every old GPU. Empty if nothing moves: drivers before 580 take no map.

    The driver wants even the GPUs that the job never had, so those are paired with what is left.
    """
    moves = {old.uuid: new.uuid for old, new in pair_own(state, own)}
    left = {device.uuid: device for device in devices if device.uuid not in moves.values()}
    for gpu in state.gpus:
        if gpu.uuid not in moves and gpu.uuid in left:
            moves[gpu.uuid] = left.pop(gpu.uuid).uuid
    others = [gpu for gpu in state.gpus if gpu.uuid not in moves]
    moves |= {old.uuid: new.uuid for old, new in _pair(others, list(left.values()))}
    return moves if any(old != new for old, new in moves.items()) else {}


def _pair(olds: Sequence[Gpu], news: Sequence[Device]) -> list[tuple[Gpu, Device]]:
    """In order, and like with like wherever that is possible."""
    free = list(news)
    pairs, unlike = [], []
    for old in olds:
        if like := next((new for new in free if new.model == old.model), None):
            free.remove(like)
            pairs.append((old, like))
        else:
            unlike.append(old)
    return [*pairs, *zip(unlike, free, strict=False)]
