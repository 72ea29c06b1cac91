"""The kinds of workload, and where each keeps its templates."""

from collections.abc import Iterator
from dataclasses import dataclass

from reprise_cluster.injection.editing import Json
from reprise_cluster.validation import refusal


@dataclass(frozen=True)
class Kind:
    plural: str
    path: str
    """To each template, of a Job if `of_jobs` and else of a pod. * is every entry."""
    of_jobs: bool = False
    job_mode: str = "NonIndexed"
    has_identity: bool = True
    """Whether a pod's replacement is known for that without the annotation "name"."""


POD = Kind("pods", "", has_identity=False)
JOB = Kind("jobs", "", of_jobs=True)
DEPLOYMENT = Kind("deployments", "spec.template", has_identity=False)
_KINDS = {
    ("", "Pod"): POD,
    ("batch", "Job"): JOB,
    ("batch", "CronJob"): Kind("cronjobs", "spec.jobTemplate", of_jobs=True),
    ("apps", "StatefulSet"): Kind("statefulsets", "spec.template"),
    ("apps", "Deployment"): DEPLOYMENT,
    ("jobset.x-k8s.io", "JobSet"): Kind(
        "jobsets", "spec.replicatedJobs.*.template", of_jobs=True, job_mode="Indexed"
    ),
    ("kubeflow.org", "PyTorchJob"): Kind("pytorchjobs", "spec.pytorchReplicaSpecs.*.template"),
    ("batch.volcano.sh", "Job"): Kind("jobs", "spec.tasks.*.template"),
}


def kind_of(version: object, name: object) -> Kind | None:
    return _KINDS.get((str(version).rpartition("/")[0], str(name)))


def found_at(parent: object, path: str, done: str = "") -> Iterator[Json]:
    step, _, rest = path.partition(".")
    if step == "*" and isinstance(parent, list | dict):
        for child in parent.values() if isinstance(parent, dict) else parent:
            yield from found_at(child, rest, f"{done}.*")
    elif not isinstance(parent, dict):
        raise refusal(f"{done[1:]} is missing, or is not what Kubernetes expects there.")
    elif step:
        yield from found_at(parent.get(step), rest, f"{done}.{step}")
    else:
        yield parent
