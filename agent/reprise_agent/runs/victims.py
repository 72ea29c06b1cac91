"""What an eviction would cost each job, so that the one with least to lose can go first."""

import time
from collections.abc import Iterable

from reprise_agent.planning.forecaster import Forecast
from reprise_agent.runs.run import Run
from reprise_core.linux.processes import resident_bytes
from reprise_proto.v1.agent_pb2 import Victim


def ranked(runs: Iterable[Run]) -> list[Victim]:
    victims = (as_victim(run) for run in runs if run.running)
    return sorted(victims, key=lambda victim: (victim.seconds_lost, victim.name))


def as_victim(run: Run) -> Victim:
    request = run.entry.request
    grace = request.pacing.grace_seconds
    saving = grace if run.saves_itself else forecast_of(run).likely.seconds
    victim = Victim(name=run.name, owner=run.user.uid, run_id=run.id)
    victim.pod_uid = run.entry.container.pod_uid
    victim.moving_seconds = min(saving, grace) + saving  # A restore takes about as long.
    victim.seconds_lost = victim.moving_seconds
    if saving > grace or run.obstacle:
        victim.unsaved_since = unsaved_since(run)
        victim.seconds_lost += max(0.0, time.time() - victim.unsaved_since)
    return victim


def unsaved_since(run: Run) -> float:
    """Unix time."""
    began = run.entry.request.description.scheduling.began
    return max([began, *(checkpoint.created for checkpoint in run.entry.checkpoints[:1])])


def forecast_of(run: Run) -> Forecast:
    """Of a checkpoint now."""
    return run.forecaster.forecast(resident_bytes(run.init.tree()), time.monotonic())
