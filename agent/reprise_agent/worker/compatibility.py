"""Every rule that a checkpoint must pass before a byte of it is restored."""

from collections.abc import Mapping
from pathlib import Path

from reprise_agent.compat.credentials import filter_misfits, identity_misfits
from reprise_agent.compat.files import file_misfits
from reprise_agent.compat.fingerprint import node_fingerprint
from reprise_agent.compat.misfit import Misfit
from reprise_agent.compat.rules import misfits
from reprise_agent.gpu.steps import Gpus
from reprise_agent.linux.credentials import User
from reprise_core.linux.processes import Process
from reprise_proto.v1.image_pb2 import Part


def all_misfits(
    part: Part,
    criu_version: tuple[int, ...],
    beside: Process,
    user: User,
    gpus: Gpus,
    devices: Mapping[str, str],
) -> list[Misfit]:
    """If it were restored where the process `beside` is."""
    return [
        *misfits(part.fingerprint, node_fingerprint(criu_version)),
        *identity_misfits(part.process, user),
        *filter_misfits(part.process, beside),
        *file_misfits(part.fingerprint, user, Path(f"/proc/{beside.pid}/root")),
        *gpus.misfits(part.gpu, devices),
    ]
