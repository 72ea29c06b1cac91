"""The controller's loop. Each round decides from the objects alone, so a restart loses nothing."""

import threading
import time

from reprise_cluster.controller import queues
from reprise_cluster.controller.clerk import Clerk, tried
from reprise_cluster.controller.feed import Feed
from reprise_cluster.controller.ranking import publish_ranks
from reprise_cluster.controller.reports import Reporter
from reprise_cluster.controller.scene import KUEUE, Job, Scene, Workload
from reprise_cluster.controller.slices import Slicer
from reprise_cluster.shapes import Pod
from reprise_core.apiserver import names
from reprise_core.apiserver.client import ApiServer, path_of

_ROUND_SECONDS = 1


def control(api: ApiServer, ending: threading.Event, *, boost: bool) -> None:
    labelled = f"{names.ENABLED}=true"
    jobs = Feed(Job, api.follow(path_of("batch/v1", "jobs"), labelSelector=labelled))
    pods = Feed(Pod, api.follow(path_of("v1", "pods"), labelSelector=labelled))
    pending = "spec.nodeName=,status.phase=Pending"
    unplaced = Feed(Pod, api.follow(path_of("v1", "pods"), fieldSelector=pending))
    workloads: Feed[Workload] | None = None
    clerk = Clerk(api)
    reporter, slicer = Reporter(clerk), Slicer(clerk)
    unreported: list[Pod] = []
    while not ending.wait(_ROUND_SECONDS):
        workloads = workloads or _workloads(clerk)  # Kueue may be installed at any time.
        feeds = (jobs, pods, unplaced, workloads)
        if not all(feed.ready.is_set() for feed in feeds if feed):
            continue
        queued = workloads.current() if workloads else []
        scene = Scene(time.time(), jobs.current(), pods.current(), unplaced.current(), queued)
        live = {pod.metadata.uid for pod in scene.pods}
        left = reporter.report(scene.jobs, [*unreported, *pods.departed(), *scene.pods])
        unreported = [pod for pod in left if pod.metadata.uid not in live]
        slicer.advance(scene)
        queues.return_to_scheduler(scene, clerk)
        queues.seat_lines(scene, clerk)
        publish_ranks(scene, clerk, boost=boost)
        for job in jobs.departed():
            clerk.forget(job)


def _workloads(clerk: Clerk) -> Feed[Workload] | None:
    with tried():
        if group := clerk.recent(f"/apis/{KUEUE}"):
            version = group["preferredVersion"]["groupVersion"]
            return Feed(Workload, clerk.api.follow(path_of(version, "workloads")))
    return None
