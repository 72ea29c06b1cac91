"""The controller's loop. Each round decides from the objects alone, so a restart loses nothing."""

import threading
import time

from reprise_cluster.controller import queues
from reprise_cluster.controller.api_writer import ApiWriter, tried
from reprise_cluster.controller.cluster_state import KUEUE, ClusterState, Job, Workload
from reprise_cluster.controller.informer import Informer
from reprise_cluster.controller.ranking import publish_ranks
from reprise_cluster.controller.reports import Reporter
from reprise_cluster.controller.slices import Slicer
from reprise_core.apiserver import names
from reprise_core.apiserver.client import ApiServer, path_of
from reprise_core.apiserver.pod import Pod

_ROUND_SECONDS = 1


def control(api: ApiServer, ending: threading.Event, *, boost: bool) -> None:
    labelled = f"{names.ENABLED}=true"
    jobs = Informer(Job, api.follow(path_of("batch/v1", "jobs"), labelSelector=labelled))
    pods = Informer(Pod, api.follow(path_of("v1", "pods"), labelSelector=labelled))
    pending = "spec.nodeName=,status.phase=Pending"
    unplaced = Informer(Pod, api.follow(path_of("v1", "pods"), fieldSelector=pending))
    workloads: Informer[Workload] | None = None
    writer = ApiWriter(api)
    reporter, slicer = Reporter(writer), Slicer(writer)
    unreported: list[Pod] = []
    while not ending.wait(_ROUND_SECONDS):
        workloads = workloads or _workloads(writer)  # Kueue may be installed at any time.
        informers = (jobs, pods, unplaced, workloads)
        if not all(informer.ready.is_set() for informer in informers if informer):
            continue
        queued = workloads.current() if workloads else []
        state = ClusterState(
            time.time(), jobs.current(), pods.current(), unplaced.current(), queued
        )
        live = {pod.metadata.uid for pod in state.pods}
        left = reporter.report(state.jobs, [*unreported, *pods.deleted(), *state.pods])
        unreported = [pod for pod in left if pod.metadata.uid not in live]
        slicer.advance(state)
        queues.return_to_scheduler(state, writer)
        queues.fill_seats(state, writer)
        publish_ranks(state, writer, boost=boost)
        for job in jobs.deleted():
            writer.forget(job)


def _workloads(writer: ApiWriter) -> Informer[Workload] | None:
    with tried():
        if group := writer.recent(f"/apis/{KUEUE}"):
            version = group["preferredVersion"]["groupVersion"]
            return Informer(Workload, writer.api.follow(path_of(version, "workloads")))
    return None
