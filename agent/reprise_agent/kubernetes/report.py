"""What the agent tells the API server about a pod.

Annotations and conditions are derived from the runs and compared with the pod, so a write that
failed, or an agent that restarted, needs no path of its own. Events are told once, or lost.
"""

import contextlib
import json
import time
from datetime import UTC, datetime
from functools import cached_property

import structlog

from reprise_agent.kubernetes import containers
from reprise_agent.kubernetes.tracked_pod import TrackedPod
from reprise_agent.runs.run import Run
from reprise_agent.runs.victims import as_victim
from reprise_core.apiserver import names
from reprise_core.apiserver.client import STRATEGIC, ApiServer, Json, path_of, unless_gone
from reprise_core.apiserver.events import event_about
from reprise_core.apiserver.loss import loss_text
from reprise_core.apiserver.objects import Condition, Object, timestamp
from reprise_core.apiserver.pod import Pod
from reprise_proto import summaries
from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import Event
from reprise_proto.v1.record_pb2 import CheckpointSummary

_REASONS = {
    Event.KIND_CHECKPOINTED: ("Normal", "Checkpointed"),
    Event.KIND_RESTORED: ("Normal", "Restored"),
    Event.KIND_FAILED: ("Warning", "CheckpointFailed"),
    Event.KIND_NOTICE: ("Warning", "Notice"),
}
_TRACKING = "batch.kubernetes.io/job-tracking"
_INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"
_HURRIED_SECONDS = 3


class Reporter:
    def __init__(self, api: ApiServer, node: str) -> None:
        self._api = api
        self._node = node

    def report(self, tracked: TrackedPod) -> None:
        """Raises RepriseError."""
        with tracked.reporting, unless_gone():
            pod = tracked.pod
            annotations = self._annotations(tracked).items() - pod.metadata.annotations.items()
            conditions = [
                {**c.model_dump(include={"type", "status", "reason", "message"}), **_now()}
                for c in _conditions(tracked)
                if (held := pod.status.holds(c.type)) is None or held.message != c.message
            ]
            skips_back_off = _skips_back_off(tracked)
            if annotations or conditions or skips_back_off:
                meta = pod.metadata
                # With the UID, so that a new pod of the same name is not written to.
                body: Json = {"metadata": {"uid": meta.uid, "annotations": dict(annotations)}}
                if skips_back_off:
                    body["metadata"]["$deleteFromPrimitiveList/finalizers"] = [_TRACKING]
                body["status"] = {"conditions": conditions}
                path = path_of("v1", "pods", meta.namespace, meta.name, "status")
                self._api.patch(path, body, STRATEGIC, timeout=_HURRIED_SECONDS)

    def announce(self, tracked: TrackedPod, event: Event) -> None:
        if event.kind in _REASONS:
            told = _in_words(event.checkpoint) if event.HasField("checkpoint") else event.text
            kind, reason = _REASONS[event.kind]
            began = any(run.entry.HasField("init") for run in tracked.runs[-1:])
            failed_restore = event.kind == Event.KIND_FAILED and not began
            self._tell(tracked.pod, kind, "RestoreFailed" if failed_restore else reason, told)

    def warn(self, tracked: TrackedPod, text: str, reason: str = "Notice") -> None:
        self._tell(tracked.pod, "Warning", reason, text)

    def shutting_down(self) -> bool:
        """Whether the kubelet says that the node is."""
        with contextlib.suppress(RepriseError):
            conditions = self._own_node().status.conditions
            return any(c.type == "Ready" and "shutting down" in c.message for c in conditions)
        return False

    def _own_node(self) -> Object:
        path = path_of("v1", "nodes", name=self._node)
        return Object.model_validate(self._api.get(path, timeout=_HURRIED_SECONDS))

    @cached_property
    def _likeness(self) -> dict[str, str]:
        labels = self._own_node().metadata.labels
        return {label: labels[label] for label in names.LIKENESS if label in labels}

    def _annotations(self, tracked: TrackedPod) -> dict[str, str]:
        wanted = {names.CHECKPOINT_ANSWER: tracked.answer} if tracked.answer else {}
        if tracked.misfit:
            wanted[names.STEERING] = json.dumps({"like": {}, "avoid": [self._node]})
        if tracked.drained:
            wanted[names.STEERING] = json.dumps({"drained": [self._node]})
        for run in tracked.runs[-1:]:
            wanted[names.JOB] = run.name
            for newest in run.entry.checkpoints[:1]:
                wanted[names.CHECKPOINT] = json.dumps(_as_json(newest))
            if run.entry.HasField("init"):
                wanted[names.STEERING] = json.dumps(self._advice(tracked.pod, run))
            if run.running:
                victim = as_victim(run)
                wanted[names.LOSS] = loss_text(victim.moving_seconds, victim.unsaved_since or None)
                wanted[names.RUNNING_SINCE] = _running_since(tracked.pod, run)
        return wanted

    def _advice(self, pod: Pod, run: Run) -> Json:
        advice: Json = {"like": self._likeness, "avoid": []}
        if found := containers.digest_of(pod, run.entry.container.id):
            revision = run.entry.request.description.revision
            advice["image"] = {"name": found[0], "digest": found[1], "revision": revision}
        return advice

    def _tell(self, pod: Pod, kind: str, reason: str, text: str) -> None:
        meta = pod.metadata
        subjects = [({"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid}, text)]
        if owner := meta.controller:
            reference = owner.model_dump(by_alias=True, exclude={"controller"})
            subjects.append((reference, f"{meta.name}: {text}"))
        for subject, message in subjects:
            about = {**subject, "namespace": meta.namespace}
            event = event_about(about, kind, reason, message, host=self._node)
            try:
                path = path_of("v1", "events", meta.namespace)
                self._api.create(path, event, timeout=_HURRIED_SECONDS)
            except RepriseError as error:
                structlog.get_logger().warning("event lost", pod=pod.full_name, why=error.what)


def _skips_back_off(tracked: TrackedPod) -> bool:
    """A Job delays its next pod ever longer for each that has ended badly, even an ignored one.

    It takes no note of a pod without its finalizer. One that bounced off its node must count, and
    so must one that carries its index's count of failures.
    """
    meta, bounced = tracked.pod.metadata, tracked.misfit or tracked.drained
    carries_count = meta.annotations.get(_INDEX_FAILURES, "0") != "0"
    return tracked.vacated and not (bounced or carries_count) and _TRACKING in meta.finalizers


def _conditions(tracked: TrackedPod) -> list[Condition]:
    pod = tracked.pod
    conditions = [
        Condition(type=names.CHECKPOINTED, status="True", reason="Durable", message=_in_words(c))
        for run in tracked.runs[-1:]
        for c in run.entry.checkpoints[:1]
    ]
    # Kubernetes marks an eviction, but neither a plain deletion nor a stop that it did not ask for.
    if tracked.vacated or (pod.metadata.deletion_timestamp and not pod.has_ended):
        reason, message = ("Misfit", "Its checkpoint does not fit this node.")
        if not tracked.misfit:
            reason, message = ("Evicted", "Its job has not failed, and can be continued.")
        conditions.append(
            Condition(type=names.INTERRUPTED, status="True", reason=reason, message=message)
        )
    return conditions


def _running_since(pod: Pod, run: Run) -> str:
    told = pod.metadata.annotations.get(names.RUNNING_SINCE, "")
    began = int(run.entry.request.description.scheduling.began)
    of_this_run = told.isascii() and told.isdigit() and len(told) < 12 and int(told) >= began
    return told if of_this_run else str(int(time.time()))


def _in_words(checkpoint: CheckpointSummary) -> str:
    return f"{summaries.in_words(checkpoint)}, taken at {summaries.timestamp(checkpoint.created)}"


def _as_json(checkpoint: CheckpointSummary) -> Json:
    return {
        "sequence": checkpoint.sequence,
        "created": round(checkpoint.created, 3),
        "bytes": checkpoint.logical_bytes,
        "seconds": summaries.seconds(checkpoint),
        "node": checkpoint.node,
        "reason": checkpoint.reason,
    }


def _now() -> Json:
    return {"lastTransitionTime": timestamp(datetime.now(UTC))}
