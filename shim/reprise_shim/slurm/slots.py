"""Keeping concurrent steps off each other's CPUs and GPUs.

A slot is a locked byte of one file. CRIU restores the locks, and they end with their holder.
"""

import contextlib
import fcntl
import os
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from reprise_proto.errors import RepriseError
from reprise_shim.slurm import allocation
from reprise_shim.slurm.layout import Layout, Node, layouts
from reprise_shim.slurm.step import Step

_FIRST_GPU = 1 << 20
_PER_NODE = 1 << 21


@dataclass(frozen=True)
class Share:
    """What a step runs on one node."""

    node: Node
    ranks: list[int]

    gpus: list[int] | None
    """As places in the job's list for that node. None for all."""

    variables: dict[str, str] = field(default_factory=dict)
    """What all of those tasks are told."""


def take(step: Step, variables: Mapping[str, str]) -> list[Share]:
    """Waits until other steps leave room. Every node is taken to have as many GPUs as this."""
    visible = len(allocation.devices(variables.get("CUDA_VISIBLE_DEVICES", "")))
    choices = _possible(step, variables, visible)
    if "overlap" in step.options:
        return [
            Share(node, ranks, None if gpus is None else list(range(gpus)))
            for node, ranks in choices[0].items()
            for gpus in [step.gpus(len(ranks), len(choices[0]))]
        ]
    slots = os.open(Path(variables[allocation.FOLDER], "slots"), os.O_RDWR)
    while True:
        for layout in choices:
            if shares := _locked(slots, step, variables, layout, visible):
                return shares
            fcntl.lockf(slots, fcntl.LOCK_UN)
        time.sleep(random.uniform(0.1, 1))


def _possible(step: Step, variables: Mapping[str, str], visible: int) -> list[Layout]:
    possible, refusals = [], []
    for layout in layouts(step, variables):
        try:
            for node, ranks in layout.items():
                step.cpus(variables, len(ranks), node.cpus)
                if (gpus := step.gpus(len(ranks), len(layout)) or 0) > visible:
                    raise RepriseError(f"it asks for {gpus} GPUs on a node that has {visible}.")
            possible.append(layout)
        except RepriseError as error:
            refusals.append(error)
    if not possible:
        raise refusals[0]
    return possible


def _locked(
    slots: int, step: Step, variables: Mapping[str, str], layout: Layout, visible: int
) -> list[Share] | None:
    shares = []
    for node, ranks in layout.items():
        first, gpus = node.place * _PER_NODE, step.gpus(len(ranks), len(layout))
        cpus = step.cpus(variables, len(ranks), node.cpus)
        if len(_lock(slots, first, node.cpus, cpus)) < cpus:
            return None
        if len(places := _lock(slots, first + _FIRST_GPU, visible, gpus or 0)) < (gpus or 0):
            return None
        shares.append(Share(node, ranks, None if gpus is None else places))
    return shares


def _lock(slots: int, first: int, present: int, wanted: int) -> list[int]:
    taken: list[int] = []
    for place in range(present):
        if len(taken) < wanted:
            with contextlib.suppress(BlockingIOError, PermissionError):  # Another step has it.
                fcntl.lockf(slots, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + place)
                taken.append(place)
    return taken
