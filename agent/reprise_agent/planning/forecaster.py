"""One run's next checkpoint, as foreseen from its memory and from what the node has learnt."""

import time
from dataclasses import dataclass

from reprise_agent.planning.cost_history import CostHistory
from reprise_agent.planning.costs import Change, Cost, Speeds, bytes_to_write
from reprise_proto.summaries import frozen_seconds
from reprise_proto.v1.record_pb2 import CheckpointSummary

_ASSUMED_MTBF = 8 * 3600.0
"""Counts as one observed run of this length, so that the first real ones do not swing it."""
_PLANNED_REASONS = ("periodic", "ahead")


@dataclass(frozen=True)
class Forecast:
    size: int
    likely: Cost
    cautious: Cost
    measured: bool
    """Whether the store's speed is known."""
    freeze: float
    """The seconds of work that a periodic checkpoint costs the job."""
    mtbf: float
    mostly_changes: bool
    """It has been seen to rewrite nearly all its memory, so a pre-copy would not help."""


class Forecaster:
    def __init__(self, cost_history: CostHistory, cap: float) -> None:
        self.gpu_bytes = 0
        self.file_bytes = 0
        self._cost_history = cost_history
        self._cap = cap
        self._noted_at = self._saved_at = time.monotonic()
        self._change: Change | None = None
        self._extra_bytes = 0
        self._last_size = 0
        self._checkpoints = 0
        self._overlaps = False
        self._freeze: float | None = None

    def forecast(self, host_bytes: int, when: float) -> Forecast:
        """Of a checkpoint at `when`, on the monotonic clock."""
        experience = self._cost_history.read()
        speeds = Speeds.of(experience.samples, self._overlaps)
        self._last_size = host_bytes + self.gpu_bytes + self.file_bytes
        size = self._last_size + self._extra_bytes
        likely, cautious = (
            speeds.cost(size, written, self.gpu_bytes, self._cap)
            for written in bytes_to_write(size, self._change, when - self._saved_at)
        )
        exposure = experience.run_seconds + time.monotonic() - self._noted_at
        change = self._change if self._checkpoints > 1 else None
        return Forecast(
            size=size,
            likely=likely,
            cautious=cautious,
            measured=speeds.measured,
            freeze=max(speeds.overhead, self._freeze or likely.setup + likely.unpaced),
            mtbf=(_ASSUMED_MTBF + exposure) / (1 + experience.interruptions),
            mostly_changes=change is not None and change.written > 0.8 * change.size,
        )

    def learn_change(self, checkpoint: CheckpointSummary, began: float) -> None:
        size, written = checkpoint.logical_bytes, checkpoint.written_bytes
        self._overlaps = _overlaps(checkpoint)
        self._change = Change(size, written, began - self._saved_at)
        self._saved_at = began
        self._checkpoints += 1
        # Deleted files, and open ones on shared storage, are in the image but were not foreseen.
        self._extra_bytes = max(0, size - self._last_size)

    def learn_speeds(self, checkpoint: CheckpointSummary, held_seconds: float) -> None:
        total = sum(phase.seconds for phase in checkpoint.phases)
        of_gpus = (phase for phase in checkpoint.phases if phase.name.startswith("gpu"))
        gpu = sum(phase.seconds - phase.overlapped_seconds for phase in of_gpus)
        self._freeze = frozen_seconds(checkpoint)
        with self._cost_history.changing() as experience:
            experience.samples.add(
                logical_bytes=checkpoint.logical_bytes,
                written_bytes=checkpoint.written_bytes,
                seconds=total - gpu,
                held=held_seconds > (total - gpu) / 5,
                gpu_bytes=self.gpu_bytes,
                gpu_seconds=gpu,
                overlapped=self._overlaps,
            )
        self.note_time()

    def continued(self, newest: CheckpointSummary) -> None:
        """A run whose last checkpoint let it go on was ended without warning."""
        self._saved_at = time.monotonic()
        self._checkpoints += 1
        self._overlaps = _overlaps(newest)
        if newest.reason in _PLANNED_REASONS:
            with self._cost_history.changing() as experience:
                experience.interruptions += 1

    def note_time(self) -> None:
        """Adds the time that the job has run to what the rate of interruptions is measured in."""
        before, self._noted_at = self._noted_at, time.monotonic()
        with self._cost_history.changing() as experience:
            experience.run_seconds += self._noted_at - before


def _overlaps(checkpoint: CheckpointSummary) -> bool:
    return any(phase.overlapped_seconds for phase in checkpoint.phases)
