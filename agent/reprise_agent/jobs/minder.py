"""What is done for a run without being asked: heartbeats, timed checkpoints, early warnings.

Each chore runs in a thread of its own, so that a store or a driver that hangs delays no other.
"""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial

import structlog

from reprise_agent.history.claim import Superseded
from reprise_agent.history.requests import CheckpointRequest
from reprise_agent.jobs.inspection import gpus_of_run, obstacles_of
from reprise_agent.jobs.run import Run
from reprise_agent.linux import processes
from reprise_agent.planning import timing
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import ReleaseRequest

_TICK_SECONDS = 0.1
_MEASURE_SECONDS = 2.0
_MEASURE_GPU_SECONDS = 20.0
"""Longer, as it starts a process."""
_LONGEST_BEAT = 5.0
"""Also how long a request from another node may wait to be seen."""
_SURVEY_WAITS = (5.0, 15.0, 30.0, 600.0)
"""The last is repeated."""


class Minder:
    def __init__(self, run: Run, on_gone: Callable[[Run], None]) -> None:
        self._run = run
        self._on_gone = on_gone
        self._chores: dict[str, threading.Thread] = {}
        self._due: dict[str, float] = {}
        self._predicted = 0.0
        self._gpu_bytes = 0
        self._failed_stops = 0
        self._surveys = 0
        self._collected = run.state.checkpoints[0].sequence if run.state.checkpoints else 0
        self._said: set[str] = set()
        threading.Thread(target=self._mind, daemon=True).start()

    def _mind(self) -> None:
        run = self._run
        threading.Thread(target=run.settle, daemon=True).start()
        while run.shim.alive() and not run.state.released:
            if not run.over:
                self._chore("beat", self._beat)
            if run.running:
                self._due.setdefault("survey", time.monotonic() + _SURVEY_WAITS[0])
                self._chore("survey", self._survey)
                self._chore("measure", self._measure)
                self._chore("measure-gpu", self._measure_gpu)
                self._plan()
            self._collect()
            time.sleep(_TICK_SECONDS)
        try:
            if not run.state.released:
                run.release(ReleaseRequest(interrupted=True))
            run.claim.collect()
        except RepriseError as error:
            structlog.get_logger().warning("not tidied", job=run.name, why=error.what)
        finally:
            self._on_gone(run)

    def _chore(self, name: str, work: Callable[[], object]) -> None:
        """Starts it, unless it is still under way or not yet due."""
        busy = name in self._chores and self._chores[name].is_alive()
        if not busy and time.monotonic() >= self._due.get(name, 0):
            self._chores[name] = threading.Thread(target=work, daemon=True)
            self._chores[name].start()

    def _postpone(self, name: str, seconds: float) -> None:
        self._due[name] = time.monotonic() + seconds

    def _plan(self) -> None:
        state, now = self._run.state, time.monotonic()
        policy = state.request.pacing
        deadlines = [(state.deadline, policy.grace_seconds)] if state.HasField("deadline") else []
        if policy.HasField("time_limit_seconds"):
            deadlines.append((state.registered + policy.time_limit_seconds, 0))
        starts = (
            timing.latest_start(state.registered, d, self._predicted, g) for d, g in deadlines
        )
        every = timing.auto_interval(self._predicted) if policy.every_auto else policy.every_seconds
        if now >= min(starts, default=math.inf):
            self._chore("stop", self._stop)
        elif every and now >= self._run.last_attempt + every:
            self._chore("periodic", self._periodic)

    def _measure(self) -> None:
        self._postpone("measure", _MEASURE_SECONDS)
        state = self._run.state
        memory = processes.resident_bytes(self._run.init.tree()) + self._gpu_bytes
        cap = state.request.pacing.max_bandwidth
        self._predicted = timing.predicted_seconds(memory, list(state.checkpoints), cap)

    def _measure_gpu(self) -> None:
        self._postpone("measure-gpu", _MEASURE_GPU_SECONDS)
        with contextlib.suppress(RepriseError):  # The survey reports a driver that fails.
            used = gpus_of_run(self._run).memory_in_use(self._run.init.tree())
            # The peak, since it reads as none during a checkpoint.
            self._gpu_bytes = max(self._gpu_bytes, used)

    def _stop(self) -> None:
        if not self._checkpoint("deadline", stop=True):
            self._failed_stops += 1
            self._postpone("stop", timing.retry_delay(self._failed_stops))

    def _periodic(self) -> None:
        self._checkpoint("periodic", stop=False)
        self._run.last_attempt = time.monotonic()

    def _checkpoint(self, reason: str, *, stop: bool) -> bool:
        try:
            self._run.checkpoint(str(uuid.uuid4()), reason, stop=stop)
        except RepriseError as error:
            if self._run.running and self._run.init.alive():
                self._warn("could not be checkpointed", error)
            return False
        return True

    def _beat(self) -> None:
        self._postpone("beat", min(_LONGEST_BEAT, self._run.node.settings.heartbeat / 4))
        try:
            for request in self._run.claim.beat():
                threading.Thread(target=partial(self._answer, request), daemon=True).start()
        except Superseded as error:
            self._run.supersede(error)
        except RepriseError as error:
            self._warn("has trouble with its store", error)

    def _answer(self, request: CheckpointRequest) -> None:
        outcome: int | RepriseError
        try:
            outcome = self._run.checkpoint(
                request.id, "request", stop=request.stop
            ).checkpoint.sequence
        except RepriseError as error:
            outcome = error
        with contextlib.suppress(RepriseError):  # Whoever asked gives up when the beats stop.
            self._run.claim.answer(request.id, outcome)

    def _collect(self) -> None:
        def collect(sequence: int) -> None:
            self._collected = sequence
            with contextlib.suppress(RepriseError):  # The next collection finds the same garbage.
                self._run.claim.collect()

        for newest in self._run.state.checkpoints[:1]:
            if newest.sequence != self._collected:
                self._chore("collect", partial(collect, newest.sequence))

    def _survey(self) -> None:
        self._surveys += 1
        self._postpone("survey", _SURVEY_WAITS[min(self._surveys, len(_SURVEY_WAITS) - 1)])
        for obstacle in obstacles_of(self._run):
            self._warn("cannot be checkpointed as it is", obstacle)

    def _warn(self, trouble: str, error: RepriseError) -> None:
        """Once each, or a periodic failure would fill the job's output."""
        if (said := trouble + error.what) not in self._said and error.cause is not Cause.ABORTED:
            self._said.add(said)
            self._run.say(f'"{self._run.name}" {trouble}: {error}\nThe job is still running.')
