"""Time slices: once a Job has had its time and other work waits, checkpoint, suspend, requeue.

The checkpoint comes first, with the job running on. A job that cannot be saved so keeps its room,
and the last checkpoint, which has only the grace period, has little left to write.
"""

import math
from collections.abc import Mapping, Sequence

from pydantic import ValidationError

from reprise_cluster import marks
from reprise_cluster.controller.api_writer import ApiWriter, tried
from reprise_cluster.controller.cluster_state import ClusterState, Job
from reprise_cluster.controller.queues import Queue, queue_of
from reprise_cluster.controller.ranking import loss_of
from reprise_cluster.controller.turns import MOST_RIVALS, Turn
from reprise_core.apiserver import names
from reprise_core.apiserver.client import path_of
from reprise_core.apiserver.objects import View
from reprise_core.apiserver.pod import Pod
from reprise_proto.units import format_duration, parse_duration

_RETRY_SECONDS = 600
_ANSWER_SECONDS = 3600


class _Answer(View):
    request: str
    error: str = ""


def slice_of(options: Mapping[str, str]) -> float:
    """The time that a Job is sure of in each turn. Raises ValueError, naming the annotation."""
    times = []
    for key in (marks.SLICE, marks.MIN_RUN) if marks.SLICE in options else ():
        try:
            times += [parse_duration(options[key])] if key in options else []
        except ValueError as error:
            raise ValueError(f"{key} cannot be {options[key]!r}: {error}.") from None
    return max(times, default=math.inf)


def time_run(pods: Sequence[Pod], now: float) -> float:
    """By the pod that began last. Waiting, pulling and restoring do not count."""
    try:
        starts = [float(pod.metadata.annotations[names.RUNNING_SINCE]) for pod in pods]
    except (KeyError, ValueError):
        return 0
    leaving = any(pod.metadata.deletion_timestamp for pod in pods)
    return (
        0
        if leaving or not all(0 <= start < math.inf for start in starts)
        else now - max(starts, default=now)
    )


class Slicer:
    def __init__(self, writer: ApiWriter) -> None:
        self._writer = writer

    def advance(self, state: ClusterState) -> None:
        """Those with least to lose go first, and no more go than there are rivals."""
        leaving = [job for job in state.jobs if self._is_leaving(job, state)]
        promised = {job.metadata.uid: {*Turn.of(job).rivals} for job in leaving}
        jobs = [job for job in state.jobs if not (job.is_over or job.spec.suspend)]
        for job in sorted(jobs, key=lambda j: loss_of(state.pods_of(j.metadata.uid), state.now)):
            with tried():
                if queue := queue_of(job, state, self._writer):
                    self._advance(job, state, queue, promised)

    def _advance(
        self, job: Job, state: ClusterState, queue: Queue, promised: dict[str, set[str]]
    ) -> None:
        pods, turn, uid = state.pods_of(job.metadata.uid), Turn.of(job), job.metadata.uid
        ran, length = time_run(pods, state.now), self._slice(job, state, queue)
        rivals = tuple(sorted(queue.rivals())[:MOST_RIVALS]) if ran >= length else ()
        others = sum(bool(to & {*rivals}) for who, to in promised.items() if who != uid)
        if turn.step == "asked":
            if rivals:
                self._follow_up(job, state, queue, Turn(step="asked", at=turn.at, rivals=rivals))
            else:
                self._note(job, Turn(step="over", at=state.now))
        elif turn.step == "away":  # Somebody has resumed it by hand.
            self._note(job, Turn(step="over", at=state.now))
        elif turn.step == "failed" and state.now < turn.at + min(length, _RETRY_SECONDS):
            return
        # If the very same ones still wait after a turn, this Job's room is not what they need.
        elif len(rivals) > others and rivals != turn.rivals:
            self._note(job, Turn(step="asked", at=state.now, rivals=rivals))
            promised[uid] = {*rivals}

    def _follow_up(self, job: Job, state: ClusterState, queue: Queue, turn: Turn) -> None:
        pods = state.pods_of(job.metadata.uid)
        # A job with --notify is never frozen: it saves itself when it is told to go.
        answers = [self._ask(pod, turn) for pod in pods if marks.NOTIFY not in job.options]
        errors = [answer.error for answer in answers if answer and answer.error]
        if state.now > turn.at + _ANSWER_SECONDS and not all(answers):
            errors.append("the agent has not answered.")
        if errors:
            self._note(job, Turn(step="failed", at=state.now))
            said = f"It keeps its room, because it could not be checkpointed: {errors[0]}"
            self._writer.record_event(job, "SliceExtended", said, "Warning")
        elif all(answers):
            queue.give_way(Turn(step="away", at=state.now, rivals=turn.rivals))
            ran = format_duration(time_run(pods, state.now))
            said = f"Making way after {ran}; waiting for room: {len(turn.rivals)}."
            self._writer.record_event(job, "SliceEnded", said)

    def _ask(self, pod: Pod, turn: Turn) -> _Answer | None:
        about = pod.metadata
        if about.annotations.get(names.CHECKPOINT_REQUEST) != turn.request:
            asking = {"metadata": {"annotations": {names.CHECKPOINT_REQUEST: turn.request}}}
            self._writer.api.patch(path_of("v1", "pods", about.namespace, about.name), asking)
        try:
            answer = _Answer.model_validate_json(about.annotations.get(names.CHECKPOINT_ANSWER, ""))
        except ValidationError:
            return None
        return answer if answer.request == turn.request else None

    def _slice(self, job: Job, state: ClusterState, queue: Queue) -> float:
        namespace = path_of("v1", "namespaces", name=job.metadata.namespace)
        options = self._writer.recent_annotations(namespace) | queue.defaults() | job.options
        owner, workload = job.metadata.controller, state.workload_of(job)
        try:
            length = slice_of(options)
            if length < math.inf and owner and owner.kind != "CronJob":
                raise ValueError(f"Its {owner.kind} decides when it runs.")
            if length < math.inf and workload and workload.spec.maximum_execution_time_seconds:
                raise ValueError("A new turn would reset Kueue's maximum execution time.")
        except ValueError as error:
            self._writer.warn_once(job, "NotSliced", str(error))
            return math.inf
        return length

    def _note(self, job: Job, turn: Turn) -> None:
        self._writer.annotate(job.path, job.metadata, turn.written)

    @staticmethod
    def _is_leaving(job: Job, state: ClusterState) -> bool:
        """Its room is promised, and the rivals may not have it yet."""
        turn = Turn.of(job)
        pods = state.pods_of(job.metadata.uid)
        emptying = any(pod.metadata.deletion_timestamp for pod in pods)
        return not job.is_over and (turn.step in ("asked", "away") or emptying)
