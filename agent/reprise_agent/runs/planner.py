"""When one run's checkpoints are due. It measures and books; the run's timers take them."""

import contextlib
import math
import random
import threading
import time
from dataclasses import dataclass

from reprise_agent.files.carry import foreseen_bytes
from reprise_agent.image.keys import RootKey
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.planning import bookings
from reprise_agent.planning.forecaster import Forecast
from reprise_agent.planning.notices import notice_seconds
from reprise_agent.runs.inspection import gpus_of_run, sandbox_of_run
from reprise_agent.runs.run import Run
from reprise_core import timing
from reprise_core.linux import processes
from reprise_core.timing import Booking, Deadline
from reprise_proto.errors import RepriseError
from reprise_proto.units import format_duration, format_size

_JITTER = 0.15
_WORTH_TELLING = 1.5
_NODE_SECONDS_PER_JOB = 0.25
"""Of CRIU's start, which jobs on one node do not get to overlap."""


@dataclass(frozen=True)
class Plan:
    """Times on the monotonic clock. What is not planned is infinitely far."""

    deadline: float = math.inf
    stop: float = math.inf
    pre_copy: float = math.inf
    periodic: float = math.inf


class Planner:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._policy = run.entry.request.pacing
        self._plan = Plan()
        self._host_bytes = 0
        self._forecast: Forecast | None = None
        self._lease_table: LeaseTable | None = None
        self._booking = threading.Lock()
        self._store_queue = 0.0
        self._too_large = False
        self._too_short = False
        self._late = False
        self._size_told = math.inf

    def plan(self) -> Plan:
        """From the latest measurements, without waiting for anything."""
        run = self._run
        if not self._host_bytes:
            self._host_bytes = processes.resident_bytes(run.init.tree())
        when = max(time.monotonic(), min(self._plan.stop, self._plan.periodic))
        forecast = self._forecast = run.forecaster.forecast(
            self._host_bytes, when if when < math.inf else time.monotonic()
        )
        self._foretell(forecast)
        self._tell_if_late()
        deadlines = self._deadlines(forecast)
        soonest = min((deadline.at for deadline in deadlines), default=math.inf)
        transfer = self._transfer_seconds(forecast, soonest)
        needed = timing.needed_lead(forecast.cautious.setup, transfer)
        stop = min((timing.latest_start(d, needed) for d in deadlines), default=math.inf)
        self._plan = Plan(
            soonest, stop, self._pre_copy(forecast, stop, transfer), self._periodic(forecast)
        )
        return self._plan

    def measure(self) -> float:
        """Returns the pause until it is worth doing again, as do the next three."""
        self._host_bytes = processes.resident_bytes(self._run.init.tree())
        return self._pause(0.25, 10.0)

    def measure_files(self) -> float:
        """Seldom, since folders are searched."""
        run = self._run
        # A process has just ended, or the survey reports it.
        with contextlib.suppress(OSError, RepriseError):
            run.forecaster.file_bytes = foreseen_bytes(run.job, sandbox_of_run(run))
        return self._pause(5.0, 600.0)

    def measure_gpus(self) -> float:
        """Seldom, since asking NVML takes a process of its own."""
        run, attempt = self._run, self._run.state.last_attempt
        with contextlib.suppress(RepriseError):  # The survey reports a driver that fails.
            size = gpus_of_run(run).memory_in_use(run.init.tree())
            # Memory leaves the GPUs during a checkpoint.
            if attempt == run.state.last_attempt and not run.journal.needs_undoing():
                run.forecaster.gpu_bytes = size
        return self._pause(5.0, 600.0)

    def book(self) -> float:
        """Shares this run's deadline with the store's other writers, once it is near enough."""
        run, deadline, now = self._run, self._plan.deadline, time.monotonic()
        size = self._forecast.cautious.bytes if self._forecast else 0
        pause = self._pause(1.0, 300.0)
        # Once it is being evicted, its worker's lease speaks for it.
        if deadline - now > bookings.horizon(size, run.budget) or run.entry.evicted_by:
            self.unbook()
            return pause
        try:
            with self._booking:
                lease_table = self._lease_table = self._lease_table or self._open_lease_table()
                own, others = bookings.exchange(lease_table, run.budget, now, deadline, size, pause)
            self._store_queue = timing.queue_seconds(own, others)
        except RepriseError:
            self._store_queue = max(self._store_queue, size / run.budget.blind_rate(1))
        if not run.running:
            self.unbook()
        return pause

    def unbook(self) -> None:
        self._store_queue = 0.0
        with self._booking:
            if self._lease_table:
                self._lease_table.withdraw()

    def _open_lease_table(self) -> LeaseTable:
        run = self._run
        key = RootKey.load(run.node.settings.key_file).leasing
        return LeaseTable(
            run.node.open_store(run.entry.request.job.store, run.user), key, run.user.uid
        )

    def _pause(self, shortest: float, longest: float) -> float:
        """Short while the job is young or a checkpoint is near."""
        now, plan = time.monotonic(), self._plan
        age = now - self._run.entry.registered
        return max(shortest, min(age / 2, (min(plan.stop, plan.pre_copy) - now) / 8, longest))

    def _deadlines(self, forecast: Forecast) -> list[Deadline]:
        state, grace = self._run.entry, self._policy.grace_seconds
        deadlines = []
        usual = timing.usual_lead(grace, forecast.size, measured=forecast.measured)
        lead = usual if self._policy.grace_is_default else grace
        if state.HasField("deadline"):
            deadlines.append(Deadline(state.deadline, lead, state.registered))
        if (imposed := self._run.imposed_end) < math.inf:
            at_once = self._run.node.drain.immediate
            deadlines.append(Deadline(imposed, grace if at_once else lead, None))
        if state.HasField("pod_deadline"):
            # A busy node needs more than the forecast. The preStop hook keeps half of the grace.
            deadlines.append(Deadline(state.pod_deadline, min(usual, grace / 2), None))
        if (limit := self._run.time_limit) < math.inf:
            deadlines.append(Deadline(limit, 0, state.registered))
        if (end := self._run.node.node_deadlines.node_end) is not None:
            deadlines.append(Deadline(end, grace, None))
        return deadlines

    def _transfer_seconds(self, forecast: Forecast, deadline: float) -> float:
        """Padded, and with the wait for other writers on this node and in the store."""
        cost = forecast.cautious
        own = Booking(deadline, timing.padded(cost.unpaced) + _NODE_SECONDS_PER_JOB)
        others = self._run.node.node_deadlines.book(self._run, own if deadline < math.inf else None)
        node_queue = timing.queue_seconds(own, others) if deadline < math.inf else 0
        return max(node_queue, timing.padded(max(cost.transfer, self._store_queue)))

    def _pre_copy(self, forecast: Forecast, stop: float, transfer: float) -> float:
        if stop == math.inf or self._policy.every_never or forecast.mostly_changes:
            return math.inf
        run = self._run
        start = timing.pre_copy_start(
            run.entry.registered, stop, transfer, measured=forecast.measured
        )
        in_time = time.monotonic() + forecast.likely.seconds < stop
        fresh = run.state.attempts and run.state.last_attempt > start - transfer
        return start if in_time and not fresh else math.inf

    def _periodic(self, forecast: Forecast) -> float:
        policy, since = self._policy, self._run.state.last_attempt
        if policy.every_seconds:
            return since + policy.every_seconds
        if policy.every_never or not (policy.every_auto or self._too_large):
            return math.inf
        interval = timing.daly_interval(forecast.freeze, policy.mtbf_seconds or forecast.mtbf)
        # Drawn afresh for each interval, but the same whenever that one is planned.
        jitter = random.Random(f"{self._run.id} {since}").uniform(-_JITTER, _JITTER)
        return since + interval * (1 + jitter)

    def _foretell(self, forecast: Forecast) -> None:
        """Bad news comes as soon as the job is large enough for it, and then only its growth."""
        run, seconds = self._run, forecast.likely.seconds
        cloud = run.node.settings.spot_notices
        notice = min(self._policy.grace_seconds, notice_seconds(cloud) if cloud else math.inf)
        if forecast.likely.transfer < 1:
            return
        need = (
            f'"{run.name}" has reached {format_size(forecast.size)} and needs about '
            f"{format_duration(round(seconds))} to checkpoint"
        )
        if seconds > notice and not self._too_large:
            self._too_large = True
            self._size_told = forecast.size
            cure = "With --every never, all work since its last checkpoint would be lost."
            if (every := self._periodic(forecast) - run.state.last_attempt) < math.inf:
                cure = f"It is checkpointed about every {format_duration(round(every))}."
            run.say(
                f"{need}, but an eviction gives it {format_duration(notice)}.\n{cure} "
                "`reprise calibrate` gives the grace period to ask for."
            )
        lengths = (d.at - d.began for d in self._deadlines(forecast) if d.began is not None)
        if 0 < (length := min(lengths, default=0)) < seconds / 0.75 and not self._too_short:
            self._too_short = True
            self._size_told = forecast.size
            run.say(
                f"{need}, but the whole run has {format_duration(round(length))}.\n"
                "It may miss its deadline. Give it more time, or a faster store."
            )
        if forecast.size > _WORTH_TELLING * self._size_told:
            self._size_told = forecast.size
            run.say(f"{need}.")

    def _tell_if_late(self) -> None:
        """Only of `--time-limit`, which nothing else enforces."""
        if not self._late and self._run.state.attempts and time.monotonic() > self._run.time_limit:
            self._late = True
            self._run.say(f'"{self._run.name}" is past its --time-limit, and is not yet saved.')
