"""Which job a pod runs: the same for its replacements, and never that of another namespace.

An owner counts by its UID, so a new Job under an old name starts afresh. Whoever may make pods in
a namespace can claim any owner there, so the namespace is part of every name.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from reprise_core.apiserver import names
from reprise_core.apiserver.job import JobSpec
from reprise_core.apiserver.objects import Object, Owner
from reprise_core.apiserver.pod import Pod
from reprise_proto.errors import RepriseError

_JOBSET_LABELS = ("jobset.sigs.k8s.io/replicatedjob-name", "jobset.sigs.k8s.io/job-index")
_NAME_THEIR_PODS = ("StatefulSet.apps", "PyTorchJob.kubeflow.org", "Job.batch.volcano.sh")
"""A replacement gets the name of the pod that it replaces."""
_READABLE_LENGTH, _DIGEST_LENGTH = 59, 20


class Workload(Object):
    spec: JobSpec = JobSpec()


Fetch = Callable[[Owner], Workload]
"""From the pod's namespace."""


@dataclass(frozen=True)
class Identity:
    name: str
    """In the store."""
    replica: str
    """Never that of another workload, even under a name that a person chose."""
    lasting: bool = True
    """Whether another pod can have it."""


def identify(pod: Pod, container: str, fetch: Fetch) -> Identity:
    meta, chosen = pod.metadata, pod.metadata.annotations.get(names.NAME)
    owner, place = _owner_and_place(pod, fetch)
    place = [] if names.PART in meta.annotations else place
    uid = owner.uid if owner else meta.uid
    key = [meta.namespace, "name" if chosen else "uid", chosen or uid, container, *place]
    digest = base64.b32encode(hashlib.sha256(json.dumps(key).encode()).digest()).decode().lower()
    title = chosen or (owner.name if owner else meta.name)
    words = "-".join([title, *(step.removeprefix(f"{title}-") for step in place)])
    readable = re.sub(r"[^\w.-]", "-", f"{meta.namespace}.{words}", flags=re.ASCII)
    return Identity(
        name=f"{readable[:_READABLE_LENGTH]}-{digest[:_DIGEST_LENGTH]}",
        replica="/".join([uid, *place]),
        lasting=bool(owner or chosen),
    )


def _owner_and_place(pod: Pod, fetch: Fetch) -> tuple[Owner | None, list[str]]:
    """The owner that outlives the pod's replacements, and which of its replicas this is."""
    owner = pod.metadata.controller
    if owner and _kind(owner) in _NAME_THEIR_PODS:
        return owner, [pod.metadata.name]
    if not owner or _kind(owner) != "Job.batch":
        return None, []
    job, index = fetch(owner), pod.metadata.annotations.get(names.COMPLETION_INDEX)
    if index is None and max(job.spec.completions, job.spec.parallelism) > 1:
        raise RepriseError(
            f"the Job {owner.name} has several pods, and nothing tells which one this replaces.",
            "Give it completionMode: Indexed.",
        )
    place = [] if index is None else [index]
    # A JobSet makes its Jobs anew at a restart, and a TrainJob its JobSet.
    if (jobset := job.metadata.controller) and _kind(jobset) == "JobSet.jobset.x-k8s.io":
        above = fetch(jobset).metadata.controller
        owner = above if above and _kind(above) == "TrainJob.trainer.kubeflow.org" else jobset
        place = [*(job.metadata.labels.get(label, "") for label in _JOBSET_LABELS), *place]
    return owner, place


def _kind(owner: Owner) -> str:
    return f"{owner.kind}.{owner.api_version.partition('/')[0]}"
