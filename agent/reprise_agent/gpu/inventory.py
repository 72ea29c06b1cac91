"""The GPUs that a job can open, as NVML describes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reprise_agent.gpu.callers import Callers
from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.holders import library_version
from reprise_core.linux import maps
from reprise_proto.errors import Cause, RepriseError


@dataclass(frozen=True)
class Device:
    uuid: str
    model: str
    minor: int
    memory_bytes: int
    free_bytes: int
    mig: bool
    users: dict[int, int]
    """Bytes of its memory by pid."""
    mps_clients: frozenset[int]


@dataclass(frozen=True)
class Inventory:
    driver_version: str
    """Empty on a node that has no driver."""
    devices: Sequence[Device]
    """In the order of the PCI bus."""
    library_version: str = ""
    """Of the libcuda with which Reprise calls the driver."""


def take_inventory(callers: Callers, timeout: float) -> Inventory:
    (answer,) = callers.ask([{"call": "inventory"}], Deadline(timeout))
    if answer is None:
        raise RepriseError(
            f"NVML did not list the GPUs within {timeout:g} s.",
            "If nvidia-smi hangs too, tell the node's administrator.",
            Cause.DEADLINE_EXCEEDED,
        )
    try:
        version, devices = str(answer["driver_version"]), [*map(_device, answer["devices"])]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        trouble = answer.get("trouble") if isinstance(answer, dict) else None
        raise RepriseError(
            f"cannot list the GPUs: {trouble or 'the answer made no sense'}.",
            "Check that nvidia-smi works, and that Reprise was installed as reprise-agent[gpu].",
        ) from None
    return Inventory(version, devices, library_version(maps.regions_of_all([callers.pid])))


def driver_branch(version: str) -> int:
    """580 for "580.95.05"."""
    branch = version.partition(".")[0]
    return int(branch) if branch.isdecimal() else 0


def _device(fields: Any) -> Device:
    return Device(
        uuid=str(fields["uuid"]),
        model=str(fields["model"]),
        minor=int(fields["minor"]),
        memory_bytes=int(fields["memory_bytes"]),
        free_bytes=int(fields["free_bytes"]),
        mig=bool(fields["mig"]),
        users={int(pid): int(size) for pid, size in fields["users"].items()},
        mps_clients=frozenset(map(int, fields["mps_clients"])),
    )
