"""Which of a job's nodes the tasks of a step may run on. A pure decision."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from reprise_proto.errors import RepriseError
from reprise_shim.slurm import hostlist
from reprise_shim.slurm.step import Step, whole


@dataclass(frozen=True)
class Node:
    place: int
    """In the job's list."""

    name: str
    cpus: int


Layout = dict[Node, list[int]]
"""Each node's ranks, in the order of the job's list."""


def job_nodes(variables: Mapping[str, str]) -> list[Node]:
    names = hostlist.names(variables.get("SLURM_JOB_NODELIST", ""))
    cpus = hostlist.counts(variables.get("SLURM_JOB_CPUS_PER_NODE", ""))
    if len(names) == len(cpus) > 1:
        return list(map(Node, itertools.count(), names, cpus))
    present = whole(variables.get("SLURM_CPUS_ON_NODE", "")) or 1
    return [Node(0, variables.get("SLURMD_NODENAME", ""), present)]


def layouts(step: Step, variables: Mapping[str, str]) -> list[Layout]:
    """There are several if the step needs only some of the nodes. The first is Slurm's choice."""
    nodes = job_nodes(variables)
    required, others = _allowed(step, nodes) if nodes[1:] else ([], nodes)
    least, most = step.node_range()
    if least > len(required) + len(others) or not required + others:
        have = len(required) + len(others)
        raise RepriseError(f"it asks for {least or 1} nodes, and can have {have} of the job's.")
    count = min(most or len(required) or len(others), len(required) + len(others))
    tasks = step.tasks(variables, count, len(nodes))
    count = min(count, tasks)
    if len(required) >= count:
        choices = [required[:count]]
    else:
        wanted = count - len(required)
        starts = range(len(others) if wanted < len(others) else 1)
        choices = [required + (others * 2)[start : start + wanted] for start in starts]
    return [
        _spread(step, variables, tasks, sorted(chosen, key=lambda node: node.place))
        for chosen in choices
    ]


def _allowed(step: Step, nodes: list[Node]) -> tuple[list[Node], list[Node]]:
    """Those that it must have, and those that it may."""
    named = set(hostlist.names(step.options.get("nodelist", "")))
    if strangers := named - {node.name for node in nodes}:
        raise RepriseError(f"{min(strangers)} is not among the job's nodes.")
    spared = named.union(hostlist.names(step.options.get("exclude", "")))
    later = nodes[whole(step.options.get("relative", "")) :]
    return [n for n in nodes if n.name in named], [n for n in later if n.name not in spared]


def _spread(step: Step, variables: Mapping[str, str], tasks: int, nodes: list[Node]) -> Layout:
    """Tasks are dealt out in turn, first to the nodes that have room."""
    most = step.tasks_per_node(variables)
    room = {node: max(1, most or node.cpus // step.cpus_per_task(variables)) for node in nodes}
    turns = (node for turn in range(max(room.values())) for node in nodes if turn < room[node])
    dealt = list(itertools.islice(itertools.chain(turns, itertools.cycle(nodes)), tasks))
    if not step.options.get("distribution", "").startswith("cyclic"):
        dealt.sort(key=lambda node: node.place)
    layout: Layout = {node: [] for node in nodes}
    for rank, node in enumerate(dealt):
        layout[node].append(rank)
    return layout
