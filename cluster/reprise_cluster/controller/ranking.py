"""Cooperative preemption: among victims of equal priority, who has least to lose."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from reprise_cluster import marks
from reprise_cluster.controller.api_writer import ApiWriter, tried
from reprise_cluster.controller.cluster_state import ClusterState
from reprise_core.apiserver import names
from reprise_core.apiserver.loss import seconds_lost
from reprise_core.apiserver.pod import Pod

RANKS = 10
"""Few, so that a checkpoint changes few Jobs' ranks, and a boost stays below the next priority."""


def loss_of(pods: Iterable[Pod], now: float) -> float:
    losses = [seconds_lost(pod.metadata.annotations.get(names.LOSS), now) for pod in pods]
    return sum(losses) if losses else math.inf


def ranks(losses: Mapping[str, float]) -> dict[str, int]:
    """From 0, which goes first. Equal losses get equal ranks."""
    levels = sorted(set(losses.values()))
    rank = {loss: at * RANKS // max(len(levels), RANKS) for at, loss in enumerate(levels)}
    return {uid: rank[loss] for uid, loss in losses.items()}


def rank_victims(state: ClusterState) -> dict[str, int]:
    """By the UID of a running Job or, under Kueue, of its Workload."""
    jobs = {job.metadata.uid: job for job in state.jobs}
    members: dict[str, list[Pod]] = defaultdict(list)
    peers: dict[str, Hashable] = {}
    for pod in state.pods:
        if pod.spec.node_name and not (pod.has_ended or pod.metadata.deletion_timestamp):
            job = jobs.get(pod.metadata.controller.uid) if pod.metadata.controller else None
            if unit := state.workload_of(job or pod) or job:
                members[unit.metadata.uid].append(pod)
                peers[unit.metadata.uid] = pod.spec.priority
    for workload in state.workloads:
        peers.pop(workload.metadata.uid, None)
        if queue := workload.holds_quota_in:  # One without Reprise would lose everything.
            peers[workload.metadata.uid] = (queue, workload.spec.priority)
    groups: dict[Hashable, dict[str, float]] = defaultdict(dict)
    for uid, group in peers.items():
        groups[group][uid] = loss_of(members.get(uid, ()), state.now)
    ours = (losses for losses in groups.values() if losses.keys() & members.keys())
    return {uid: rank for losses in ours for uid, rank in ranks(losses).items()}


def publish_ranks(state: ClusterState, writer: ApiWriter, *, boost: bool) -> None:
    """A boost must end with the admission, or the victim would come back and preempt its equals."""
    ranked = {uid: str(rank) for uid, rank in rank_victims(state).items()}
    for workload in state.workloads:
        has = workload.metadata.annotations
        rank = ranked.get(workload.metadata.uid) if boost else None
        anothers = marks.KUEUE_BOOST in has and has[marks.KUEUE_BOOST] != has.get(marks.RANK)
        if rank != has.get(marks.RANK) and not anothers:
            with tried():
                change = dict.fromkeys((marks.RANK, marks.KUEUE_BOOST), rank)
                writer.annotate(workload.path, workload.metadata, change)
    for job in state.jobs:
        rank = ranked.get((state.workload_of(job) or job).metadata.uid)
        if rank != job.metadata.annotations.get(marks.RANK):
            with tried():
                writer.annotate(job.path, job.metadata, {marks.RANK: rank})
