"""Devices that stay open after the CUDA checkpoint: those of forked workers and NVML monitors.

CRIU refuses them, and its --external does not apply to devices, so a plugin lets them through.
The plugin is told each descriptor. One that let every NVIDIA device through would also dump,
without its GPU state, a process that started CUDA just before CRIU froze it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from reprise_agent.criu import plugins
from reprise_agent.gpu.errors import RetryCheckpoint
from reprise_agent.gpu.holders import Holder, find_holders
from reprise_proto.errors import Cause, RepriseError


def dump_arguments(holders: Sequence[Holder]) -> list[str]:
    named = [
        f"--external=nvidia[{holder.inner_pid}:{','.join(map(str, holder.descriptors))}]"
        for holder in holders
        if holder.descriptors
    ]
    return [plugins.LOAD, *named] if holders else []


def restore_arguments() -> list[str]:
    return [plugins.LOAD]


@contextlib.contextmanager
def blaming_latecomers(
    known: Sequence[Holder], list_pids: Callable[[], list[int]]
) -> Iterator[None]:
    """Turns a failed dump into RetryCheckpoint if a device was opened since `known` was listed."""
    try:
        yield
    except RepriseError as error:
        before = {holder.pid: holder.descriptors.items() for holder in known}
        for holder in find_holders(list_pids()):
            if holder.descriptors.items() - before.get(holder.pid, ()):
                raise RetryCheckpoint(
                    f"{holder} opened a GPU just as the checkpoint began.",
                    "Checkpoint it again.",
                    Cause.UNAVAILABLE,
                ) from error
        raise
