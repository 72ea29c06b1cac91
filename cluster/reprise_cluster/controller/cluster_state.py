"""What the controller knows at one moment."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from reprise_core.apiserver.client import path_of
from reprise_core.apiserver.job import JobSpec
from reprise_core.apiserver.objects import Metadata, Object, Status, View
from reprise_core.apiserver.pod import Pod

KUEUE = "kueue.x-k8s.io"


class _Grace(View):
    termination_grace_period_seconds: int = 30


class _Template(View):
    metadata: Metadata = Metadata()
    spec: _Grace = _Grace()


class _JobSpec(JobSpec):
    template: _Template = _Template()


class Job(Object):
    spec: _JobSpec

    @property
    def path(self) -> str:
        return path_of("batch/v1", "jobs", self.metadata.namespace, self.metadata.name)

    @property
    def options(self) -> dict[str, str]:
        """Its own annotations, which can be changed while it runs, over its template's."""
        return self.spec.template.metadata.annotations | self.metadata.annotations

    @property
    def is_over(self) -> bool:
        endings = ("Complete", "Failed", "FailureTarget", "SuccessCriteriaMet")
        return bool(self.metadata.deletion_timestamp) or any(map(self.status.holds, endings))


class _WorkloadSpec(View):
    queue_name: str = ""
    priority: int = 0
    active: bool = True
    maximum_execution_time_seconds: int | None = None


class _Admission(View):
    cluster_queue: str


class _WorkloadStatus(Status):
    admission: _Admission | None = None


class Workload(Object):
    """Kueue's record of a job's place in a queue."""

    api_version: str
    spec: _WorkloadSpec
    status: _WorkloadStatus = _WorkloadStatus()

    @property
    def path(self) -> str:
        return path_of(self.api_version, "workloads", self.metadata.namespace, self.metadata.name)

    @property
    def is_live(self) -> bool:
        over = self.metadata.deletion_timestamp or self.status.holds("Finished")
        return self.spec.active and not over

    @property
    def holds_quota_in(self) -> str | None:
        admission = self.status.admission
        kept = self.is_live and not self.status.holds("Evicted")
        return admission.cluster_queue if admission and kept else None


@dataclass
class ClusterState:
    now: float
    jobs: list[Job] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    """These two have the label."""
    unplaced: list[Pod] = field(default_factory=list)
    """All pods that have no node."""
    workloads: list[Workload] = field(default_factory=list)

    def pods_of(self, owner_uid: str) -> list[Pod]:
        """Those that have not ended."""
        return self._pods.get(owner_uid, [])

    def workload_of(self, each: Object) -> Workload | None:
        """Its own, or its owner's."""
        owner = each.metadata.controller
        return self._workloads.get(each.metadata.uid) or self._workloads.get(
            owner.uid if owner else ""
        )

    @cached_property
    def _pods(self) -> dict[str, list[Pod]]:
        owned = defaultdict(list)
        for pod in self.pods:
            if pod.metadata.controller and not pod.has_ended:
                owned[pod.metadata.controller.uid].append(pod)
        return owned

    @cached_property
    def _workloads(self) -> dict[str, Workload]:
        live = (each for each in self.workloads if each.is_live)
        return {owner.uid: each for each in live for owner in each.metadata.owner_references}
