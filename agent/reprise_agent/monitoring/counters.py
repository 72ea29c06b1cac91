"""The counters and histograms.

Every label's values are listed here and none comes from a user, so the number of series is fixed.
All exist from the start, since `increase()` cannot see the step by which a series is born.
"""

import itertools
import time
from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from reprise_agent.runs.messages import DEADLINES, EVICTIONS
from reprise_agent.runs.observer import Ending, Operation, operation_of
from reprise_proto import summaries
from reprise_proto.errors import Cause
from reprise_proto.problems import cause_named
from reprise_proto.v1.agent_pb2 import ReleaseResponse
from reprise_proto.v1.worker_pb2 import Outcome, Run

_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600, 1800)
_MARGINS = (0, 1, 2, 5, 10, 20, 30, 60, 120, 300)
_BYTES = tuple(step * 10.0**power for power in range(7, 12) for step in (1, 3))
_REASONS = (*EVICTIONS, "periodic", "ahead", "request", "other")


class Counters:
    def __init__(self, metrics: CollectorRegistry) -> None:
        def histogram(
            name: str, meaning: str, buckets: Iterable[float], **labels: Iterable[str]
        ) -> Histogram:
            made = Histogram(name, meaning, labels, buckets=tuple(buckets), registry=metrics)
            _begin_at_zero(made, labels)
            return made

        def counter(name: str, meaning: str, **labels: Iterable[str]) -> Counter:
            made = Counter(name, meaning, labels, registry=metrics)
            _begin_at_zero(made, labels)
            return made

        self._checkpoints = histogram(
            "reprise_checkpoint_seconds", "Until durable.", _SECONDS, reason=_REASONS
        )
        self._freezes = histogram(
            "reprise_freeze_seconds", "What a checkpoint took from a job that went on.", _SECONDS
        )
        self._sizes = histogram("reprise_checkpoint_bytes", "Before compression.", _BYTES)
        self._written = counter("reprise_written_bytes", "Added to the store.")
        self._margins = histogram(
            "reprise_deadline_margin_seconds", "Left when a last checkpoint was durable.", _MARGINS
        )
        self._misses = counter(
            "reprise_deadline_misses", "Evictions not saved in time.", kind=("late", "unsaved")
        )
        self._restores = histogram("reprise_restore_seconds", "Until the job runs.", _SECONDS)
        self._fallbacks = counter(
            "reprise_restore_fallbacks", "Restores that had to pass over the newest checkpoint."
        )
        self._failures = counter(
            "reprise_failures",
            "Operations that failed.",
            operation=get_args(Operation),
            cause=Cause.__members__,
        )
        self._endings = counter("reprise_runs", "Runs that have ended.", ending=get_args(Ending))
        self._saved = counter("reprise_saved_seconds", "Work that restores brought back.")
        self._saved_gpu = counter("reprise_saved_gpu_seconds", "The same, times its GPUs.")
        self._lost = counter("reprise_lost_seconds", "Work that restored jobs must do again.")

    def operated(self, run: Run, outcome: Outcome) -> None:
        if outcome.HasField("checkpoint"):
            self._checkpointed(run, outcome)
        elif outcome.HasField("problem"):
            cause = cause_named(outcome.problem.cause)
            self._failures.labels(operation_of(run, outcome), cause.name).inc()
        elif outcome.restored.HasField("checkpoint"):
            self._restored(run, outcome)

    def ended(self, run: Run, ending: Ending) -> None:
        if not _speaks_for_job(run):
            return
        self._endings.labels(ending).inc()
        passed = (0 < at <= time.monotonic() for at in (run.deadline, run.imposed_deadline))
        out_of_time = run.had_notice or any(passed)
        saves_itself = run.request.description.scheduling.notify_signal
        if ending in ("interrupted", "wrecked") and out_of_time and not saves_itself:
            self._misses.labels("unsaved").inc()

    def _checkpointed(self, run: Run, outcome: Outcome) -> None:
        own = outcome.own_part if outcome.HasField("own_part") else outcome.checkpoint
        reason = outcome.checkpoint.reason if outcome.checkpoint.reason in _REASONS else "other"
        self._checkpoints.labels(reason).observe(summaries.seconds(own))
        self._sizes.observe(own.logical_bytes)
        self._written.inc(own.written_bytes)
        if outcome.ending != ReleaseResponse.ENDING_STOPPED:
            self._freezes.observe(summaries.frozen_seconds(own))
        elif reason in DEADLINES and run.evicted_by and _speaks_for_job(run):
            margin = run.evicted_by - time.monotonic()
            self._margins.observe(max(0.0, margin))  # A sum must never fall.
            self._misses.labels("late").inc(margin < 0)

    def _restored(self, run: Run, outcome: Outcome) -> None:
        """Only the last slice's work counts, so no second is saved twice."""
        used, newest = outcome.restored.checkpoint, run.checkpoints[0]
        account = run.response.scheduling
        passed_over = max(0.0, newest.created - used.created)
        saved = max(0.0, account.kept_seconds - passed_over)
        self._restores.observe(summaries.seconds(used))
        self._saved_gpu.inc(saved * outcome.gpus)
        if _speaks_for_job(run):
            self._fallbacks.inc(used.sequence != newest.sequence)
            self._saved.inc(saved)
            self._lost.inc(account.lost_seconds + account.kept_seconds - saved)


def _speaks_for_job(run: Run) -> bool:
    """What concerns a job on several nodes as a whole is counted by its first part."""
    return not run.request.group.index


def _begin_at_zero(metric: Counter | Histogram, labels: dict[str, Iterable[str]]) -> None:
    for values in itertools.product(*labels.values()) if labels else ():
        metric.labels(*values)
