"""Devices that stay open after the CUDA checkpoint: those of forked workers and NVML monitors.

CRIU refuses them, and its --external does not apply to devices, so a plugin lets them through.
The plugin is told each descriptor. One that let every NVIDIA device through would also dump,
without its GPU state, a process that started CUDA just before CRIU froze it.
"""

from collections.abc import Sequence
from pathlib import Path

from reprise_agent.gpu.holders import Holder

_LOAD_PLUGIN = f"--libdir={Path(__file__).with_name('plugin')}"


def dump_arguments(holders: Sequence[Holder]) -> list[str]:
    named = [
        f"--external=nvidia[{holder.inner_pid}:{','.join(map(str, holder.descriptors))}]"
        for holder in holders
        if holder.descriptors
    ]
    return [_LOAD_PLUGIN, *named] if holders else []


def restore_arguments() -> list[str]:
    return [_LOAD_PLUGIN]
