"""Copies what the agents write on pods to the pods' owners, where it outlives them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from pydantic import Field, ValidationError

from reprise_cluster import marks, placements
from reprise_cluster.controller.api_writer import ApiWriter, tried
from reprise_cluster.controller.cluster_state import Job
from reprise_core.apiserver import names
from reprise_core.apiserver.client import STRATEGIC, Json
from reprise_core.apiserver.objects import Object, View, timestamp
from reprise_core.apiserver.pod import Pod


class _Checkpoint(View):
    created: float = Field(ge=0, lt=1e11)


def newer_condition(job: Job, pods: Iterable[Pod]) -> Json | None:
    """The condition of the pod that was checkpointed last, unless the Job has it already."""
    shown = job.status.holds(names.CHECKPOINTED)
    since = (shown and shown.last_transition_time) or datetime.min.replace(tzinfo=UTC)
    reports = []
    for pod in pods:
        try:
            last = _Checkpoint.model_validate_json(
                pod.metadata.annotations.get(names.CHECKPOINT, "")
            )
        except ValidationError:
            continue
        if condition := pod.status.holds(names.CHECKPOINTED):
            when = datetime.fromtimestamp(int(last.created), UTC)
            reports.append((when, condition.message, condition.reason))
    if not reports:
        return None
    when, message, reason = max(reports)
    if when < since or (shown and (when, message) == (since, shown.message)):
        return None
    times = dict.fromkeys(("lastProbeTime", "lastTransitionTime"), timestamp(when))
    return {
        "type": names.CHECKPOINTED,
        "status": "True",
        "reason": reason,
        "message": message,
    } | times


class Reporter:
    def __init__(self, writer: ApiWriter) -> None:
        self._writer = writer
        self._copied: dict[str, str] = {}

    def report(self, jobs: Sequence[Job], pods: Sequence[Pod]) -> list[Pod]:
        """Returns the pods whose news could not be copied."""
        owned = defaultdict(list)
        for pod in pods:
            if pod.metadata.controller:
                owned[pod.metadata.controller.uid].append(pod)
        by_uid = {job.metadata.uid: job for job in jobs}
        self._copied = {uid: self._copied.get(uid, "") for uid in (p.metadata.uid for p in pods)}
        left = dict(owned)
        for uid, family in owned.items():
            with tried():
                self._steer(uid, family)
                if uid in by_uid and (condition := newer_condition(by_uid[uid], family)):
                    change = {"metadata": {"uid": uid}, "status": {"conditions": [condition]}}
                    self._writer.api.patch(f"{by_uid[uid].path}/status", change, STRATEGIC)
                del left[uid]
        return [pod for family in left.values() for pod in family]

    def _steer(self, uid: str, pods: Sequence[Pod]) -> None:
        advice = {p.metadata.uid: p.metadata.annotations.get(names.STEERING, "") for p in pods}
        path = placements.owner_path(pods[0].metadata)
        if path is None or advice.items() <= self._copied.items():
            return
        found = self._writer.api.find(path)
        owner = found and Object.model_validate(found).metadata
        if owner and owner.uid == uid:
            text = placements.remembered(owner, (pod.metadata for pod in pods))
            if text:
                self._writer.annotate(path, owner, {marks.PLACEMENTS: text})
        self._copied |= advice
