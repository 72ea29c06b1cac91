"""One run of a job on this node, from its claim to its release.

The journal's lock makes its operations take turns, also with a worker that an earlier agent left
behind. Whoever takes the lock first settles what the last worker did, so a restarted agent needs
no path of its own.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

from reprise_agent.group.board import Board
from reprise_agent.history.claim import Claim, Superseded
from reprise_agent.history.history import History
from reprise_agent.jobs import fellowship
from reprise_agent.jobs.node import Node
from reprise_agent.jobs.observer import ending_of
from reprise_agent.jobs.places import Holder
from reprise_agent.jobs.results import flush_results
from reprise_agent.linux.processes import Process, resident_bytes
from reprise_agent.pacing.budget import Budget
from reprise_agent.planning.forecaster import Forecaster
from reprise_agent.planning.notebook import Notebook
from reprise_agent.worker.journal import Journal, identity_of, process_of, user_of
from reprise_agent.worker.pacing import held_seconds
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.problems import from_problem, printable, to_problem
from reprise_proto.v1 import worker_pb2
from reprise_proto.v1.agent_pb2 import (
    CheckpointResponse,
    Event,
    ReleaseRequest,
    ReleaseResponse,
    RestoreResponse,
)
from reprise_proto.v1.worker_pb2 import Order, Outcome

DEADLINES = ("deadline", "signal", "drain")
"""The reasons for a stop that must be done by a certain time."""
EVICTIONS = (*DEADLINES, "slice", "total-time", "preempted")
"""The reasons for a stop after which the job should be requeued."""
SCHEDULERS_OWN = "scheduler/"
"""Begins the id of a scheduler's operation, or a job could use it up beforehand."""

_CRASHES = {128 + n for n in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP)}
_SUSPICION_SECONDS = 10
"""A crash this soon after a failed checkpoint is blamed on the checkpoint."""
_OUTCOMES_KEPT = 64
_CHECKPOINTS_TRIED = 64
"""By a restore. An order must fit in one datagram."""
_END_SECONDS = 60


class Run:
    def __init__(self, node: Node, state: worker_pb2.Run, journal: Journal) -> None:
        self.node = node
        self.state = state
        self.journal = journal
        self.id = state.request.run_id
        self.name = state.request.job.name
        self.part = state.request.group.index
        self.user = user_of(state)
        self.holder = Holder(state.uid, self.id)
        self.shim = process_of(state.shim)
        self.last_attempt = time.monotonic()
        """When the job began, or the last checkpoint ended, well or not."""
        self.attempts = 0
        self.busy = False
        """A worker of this agent has it in hand."""
        self.on_change: Callable[[], None] = lambda: None
        store = state.request.job.store
        self.budget = Budget.of(store, state.request.pacing, node.settings.pacing_site())
        notebook = Notebook.of(node.shared_dir, state.uid, store)
        self.forecaster = Forecaster(notebook, self.budget.cap)
        self._failure: tuple[float, Outcome] | None = None
        self._outcomes: dict[str, Outcome] = {}
        self._changed = threading.Condition()

    @cached_property
    def claim(self) -> Claim:
        return self._history.held(self.state.claim_id, self.part)

    @cached_property
    def board(self) -> Board:
        """Only of a job on several nodes."""
        return Board(self._history.folder, self.state.claim_id, self.state.request.group)

    @property
    def in_group(self) -> bool:
        return self.state.request.HasField("group")

    @cached_property
    def _history(self) -> History:
        """Opened on demand, since the store may be away when an agent takes a run over."""
        store = self.state.request.job.store
        history = self.node.catalog(store, self.user).open(self.name)
        if history is None:
            raise RepriseError(
                f'"{self.name}" is no longer in the store {store}.',
                "Check that its file system is mounted.",
                Cause.UNAVAILABLE,
            )
        return history

    @property
    def init(self) -> Process:
        return process_of(self.state.init)

    @property
    def running(self) -> bool:
        return self.state.HasField("init") and not self.over

    @property
    def over(self) -> bool:
        return self.state.HasField("ending")

    @property
    def saves_itself(self) -> bool:
        return bool(self.state.request.description.scheduling.notify_signal)

    @property
    def time_limit(self) -> float:
        """On the monotonic clock, as are the next two, and infinite if there is none."""
        policy = self.state.request.pacing
        limited = policy.HasField("time_limit_seconds")
        return self.state.registered + policy.time_limit_seconds if limited else math.inf

    @property
    def imposed_end(self) -> float:
        """By a scheduler, through the API."""
        drained = self.node.drain.ends(self.state.request.pacing.grace_seconds)
        return min(self.state.imposed_deadline or math.inf, drained)

    @property
    def ends(self) -> float:
        """The first moment at which somebody may kill it."""
        known = (self.state.evicted_by, self.state.deadline, self.node.agenda.node_end)
        return min([self.imposed_end, *filter(None, known)])

    def has_seen(self, operation_id: str) -> bool:
        return operation_id in self._outcomes

    def say(self, text: str) -> None:
        self.publish(Event(kind=Event.KIND_NOTICE, text=printable(text)))

    def publish(self, event: Event) -> None:
        event.owner, event.name, event.run_id = self.user.uid, self.name, self.id
        self.node.events.publish(event)

    def attach(self, init: Process) -> None:
        with self._changing():
            if self.state.HasField("init"):
                return
            self.state.init.CopyFrom(identity_of(init))
            self.last_attempt = time.monotonic()
        self.publish(Event(kind=Event.KIND_STARTED))
        self.node.workers.warm_up()

    def set_deadline(self, seconds_left: float | None) -> None:
        with self._changing():
            if seconds_left is None:
                self.state.ClearField("deadline")
            else:
                self.state.deadline = time.monotonic() + seconds_left

    def impose_deadline(self, seconds_left: float | None) -> None:
        """Kept apart from the shim's, which the shim sets again and again."""
        with self._changing():
            if seconds_left is None:
                self.state.ClearField("imposed_deadline")
            else:
                self.state.imposed_deadline = time.monotonic() + seconds_left

    def restore(self, operation_id: str, descriptors: Mapping[str, int]) -> RestoreResponse:
        order = Order(operation_id=operation_id, restore=Order.Restore(descriptors=descriptors))
        with self._turn() as lock:
            if operation_id not in self._outcomes:
                orderly = "order" in descriptors or not self.state.response.agent_starts
                possible = self.state.checkpoints or (self.in_group and orderly)
                if self.state.HasField("init") or self.over or not possible:
                    raise RepriseError(f'this run of "{self.name}" has nothing to restore.')
                self._carry_out(order, [lock, *descriptors.values()])
                if self.running and self.state.checkpoints:
                    self.forecaster.continued(self.state.checkpoints[0])
            return _succeeded(self._outcomes[operation_id]).restored

    def checkpoint(
        self,
        operation_id: str,
        reason: str,
        *,
        stop: bool,
        by: float | None = None,
        follows: bool = False,
    ) -> CheckpointResponse:
        """A stop does not queue behind a checkpoint that is under way: it takes that one over.

        `by` is an eviction's deadline on the monotonic clock. Without it, it has `--grace`.
        `follows` is to join the checkpoint that another part of the job has begun.
        """
        if self.saves_itself:
            raise RepriseError("it runs with --notify, so it saves its own state.")
        by = by or time.monotonic() + self.state.request.pacing.grace_seconds
        with self._changed:
            self._changed.wait_for(lambda: self.running or self.over)
        if stop and operation_id not in self._outcomes:
            if reason in EVICTIONS:
                self._evict_by(by, reason)
            self.journal.save_stop(reason)
        # Neither limit may cost a job its last checkpoint, or keep the other parts of one frozen.
        exempt = stop or follows or reason == "ahead" or operation_id in self._outcomes
        with self._within_limits(operation_id, exempt), self._turn() as lock:
            if operation_id not in self._outcomes and not self.over:
                if stop:
                    self.journal.save_stop(reason)
                self._take_checkpoint(operation_id, reason, follows, lock)
            if stop:
                self.journal.save_stop("")
                with self._changing():
                    self.state.ClearField("evicted_by")
            if outcome := self._outcomes.get(operation_id):
                summary = _succeeded(outcome).checkpoint
                return CheckpointResponse(checkpoint=summary, stopped=bool(outcome.ending))
        if self.state.ending.ending == ReleaseResponse.ENDING_STOPPED:
            return CheckpointResponse(checkpoint=self.state.ending.checkpoint, stopped=True)
        raise RepriseError("the job ended first.", cause=Cause.ABORTED)

    def release(self, request: ReleaseRequest) -> ReleaseResponse:
        with self._turn():
            if not self.over:
                self._end(self._own_ending(request))
            if not request.HasField("exit_status"):
                self.init.kill_tree()  # The next copy must not meet what is left of this one.
            if self.in_group and not self.state.released:
                fellowship.leave(self.board, self.state.ending, request)
            try:
                self._record_ending(request)
            except RepriseError as error:
                if self.state.ending.ending == ReleaseResponse.ENDING_OWN:
                    raise
                # The shim must hear of a stop all the same, or the job would not be requeued.
                self.say(f"the job's end could not be recorded: {error}")
            if not self.state.released:
                with self._changing():
                    self.state.released = True
                for observer in self.node.observers:
                    observer.ended(self.state, ending_of(self.state, request))
                self.publish(Event(kind=Event.KIND_ENDED))
            return self.state.ending

    def abandon(self, error: RepriseError) -> None:
        """Ends it at once, without waiting for a turn. After Again, its shim restores it."""
        self._end(self._abandoned(error))

    def settle(self) -> None:
        with self.node.places.seized(self.holder), self._turn():
            pass

    @contextlib.contextmanager
    def _within_limits(self, operation_id: str, exempt: bool) -> Iterator[None]:
        node, store = self.node, self.state.request.job.store
        with contextlib.ExitStack() as stack:
            try:
                if exempt:
                    stack.enter_context(node.places.seized(self.holder))
                else:
                    node.quota.check(partial(node.catalog, store, self.user), self.user.uid, store)
                    stack.enter_context(node.places.awaited(self.holder, lambda: self.over))
            except RepriseError as error:
                failure = Event(kind=Event.KIND_FAILED, operation_id=operation_id)
                failure.text = printable(error.what)
                self.publish(failure)
                raise
            yield

    @contextlib.contextmanager
    def _turn(self) -> Iterator[int]:
        with self.journal.locked() as lock:
            self._settle(lock)
            yield lock

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self.journal.save_run(self.state)
            self._changed.notify_all()
        self.on_change()

    def _evict_by(self, by: float, reason: str) -> None:
        with self._changing():
            self.state.had_notice |= reason in DEADLINES
            self.state.evicted_by = min(by, self.ends)

    def _take_checkpoint(self, operation_id: str, reason: str, follows: bool, lock: int) -> None:
        began = time.monotonic()
        forecast = self.forecaster.forecast(resident_bytes(self.init.tree()), began)
        order = Order(operation_id=operation_id)
        order.checkpoint.reason, order.checkpoint.follows = reason, follows
        order.checkpoint.predicted_seconds = forecast.likely.seconds
        order.checkpoint.setup_seconds = forecast.likely.setup
        order.checkpoint.expected_bytes = forecast.likely.bytes
        self.attempts += 1
        self._carry_out(order, [lock])
        if (outcome := self._outcomes[operation_id]).HasField("checkpoint"):
            held = held_seconds(self.journal, operation_id)
            own = outcome.own_part if self.in_group else outcome.checkpoint
            self.forecaster.learn(own, began, held)
        self.on_change()

    def _settle(self, lock: int) -> None:
        self._absorb(self.journal.outcome())
        if not self.state.HasField("init") and (keeper := self.journal.keeper()).alive():
            keeper.kill_tree()  # Its worker died in the last step, and a retry would make two.
            keeper.wait(_END_SECONDS)
        if self.journal.needs_undoing():
            self._send(Order(operation_id=f"undo-{time.time_ns()}", thaw=Order.Thaw()), [lock])
            self._absorb(self.journal.outcome())

    def _carry_out(self, order: Order, descriptors: list[int]) -> None:
        self.busy = True
        try:
            status = self._send(order, descriptors)
        finally:
            self.last_attempt, self.busy = time.monotonic(), False
        if self.journal.outcome().operation_id != order.operation_id:
            died = RepriseError(f"its worker died with status {status}.", cause=Cause.INTERNAL)
            self.journal.save_outcome(
                Outcome(operation_id=order.operation_id, problem=to_problem(died))
            )
        self._settle(descriptors[0])
        if not self.over:
            self.node.workers.warm_up()

    def _send(self, order: Order, descriptors: list[int]) -> int:
        with self._changed:
            order.run.CopyFrom(self.state)
        order.run.request.ClearField("description")  # A command line can be megabytes long.
        del order.run.checkpoints[_CHECKPOINTS_TRIED:]
        order.folder = str(self.journal.folder)
        self.node.equip(order)

        def relay(event: Event) -> None:
            event.operation_id = order.operation_id
            event.stopping = bool(self.journal.stop())
            self.publish(event)

        return self.node.workers.carry_out(order, descriptors, relay)

    def _absorb(self, outcome: Outcome) -> None:
        if not outcome.operation_id or outcome.operation_id in self._outcomes:
            return
        self._outcomes[outcome.operation_id] = outcome
        if len(self._outcomes) > _OUTCOMES_KEPT:
            del self._outcomes[next(iter(self._outcomes))]
        if outcome.operation_id != self.state.observed:  # Or the agent before this one told them.
            for observer in self.node.observers:
                observer.operated(self.state, outcome)
        event = Event(operation_id=outcome.operation_id)
        with self._changing():
            self.state.observed = outcome.operation_id
            if outcome.HasField("checkpoint"):
                event.kind = Event.KIND_CHECKPOINTED
                event.checkpoint.CopyFrom(outcome.checkpoint)
                del self.state.checkpoints[:]  # A running job needs only the newest.
                self.state.checkpoints.append(outcome.checkpoint)
            elif outcome.HasField("problem"):
                event.kind, event.text = Event.KIND_FAILED, outcome.problem.what
                self._failure = (time.monotonic(), outcome)
            elif outcome.HasField("init"):
                event.kind = Event.KIND_RESTORED if self.state.checkpoints else Event.KIND_STARTED
                event.checkpoint.CopyFrom(outcome.restored.checkpoint)
                self.state.init.CopyFrom(outcome.init)
                self.state.keeper.CopyFrom(outcome.keeper)
        if event.kind:
            self.publish(event)
        if outcome.ending:
            self._end(self._ending(outcome.ending, outcome))
            with contextlib.suppress(RepriseError):  # The shim's release tries again, and tells.
                self._record_ending(ReleaseRequest())

    def _own_ending(self, request: ReleaseRequest) -> ReleaseResponse:
        if self._failure and request.exit_status in _CRASHES:
            failed_at, outcome = self._failure
            if time.monotonic() - failed_at < _SUSPICION_SECONDS:
                return self._ending(ReleaseResponse.ENDING_WRECKED, outcome)
        failed = self.in_group and request.exit_status and not request.interrupted
        if failed and (loss := fellowship.await_loss(self.board, self.node.settings.heartbeat)):
            return self._abandoned(loss)
        ending = ReleaseResponse(ending=ReleaseResponse.ENDING_OWN)
        at_stake = self.state.checkpoints or self.journal.failed_syncs()
        lost = _finishes(request) and at_stake and flush_results(self.state, self.journal)
        if lost and request.exit_status == 0:
            ending.problem.CopyFrom(to_problem(lost))
        return ending

    def _abandoned(self, error: RepriseError) -> ReleaseResponse:
        again = isinstance(error, Again)
        kind = ReleaseResponse.ENDING_WRECKED if again else ReleaseResponse.ENDING_SUPERSEDED
        ending = self._ending(kind, Outcome(problem=to_problem(error)))
        # Only the first part can have a rival. For the others, that is their next first part.
        rivalled = isinstance(error, Superseded) and not self.part
        ending.requeue = not again and not rivalled
        return ending

    def _ending(self, kind: ReleaseResponse.Ending.ValueType, outcome: Outcome) -> ReleaseResponse:
        ending = ReleaseResponse(ending=kind)
        if self.state.checkpoints:
            ending.checkpoint.CopyFrom(self.state.checkpoints[0])
        if kind == ReleaseResponse.ENDING_STOPPED:
            ending.requeue = ending.checkpoint.reason in EVICTIONS
        else:
            ending.problem.CopyFrom(outcome.problem)
        return ending

    def _end(self, ending: ReleaseResponse) -> None:
        with self._changing():
            if self.over:
                return
            self.state.ending.CopyFrom(ending)
        if ending.ending != ReleaseResponse.ENDING_OWN:
            self.init.kill_tree()

    def _record_ending(self, request: ReleaseRequest) -> None:
        # No file of a job that is recorded as stopped is cut back, unless it has several parts.
        ending, still = self.state.ending, self.in_group or not self.journal.astir()
        with contextlib.suppress(Superseded):
            if ending.ending == ReleaseResponse.ENDING_STOPPED:
                self.claim.release(stopped=still, requeued=ending.requeue)
            elif (
                ending.ending == ReleaseResponse.ENDING_OWN
                and _finishes(request)
                and not ending.HasField("problem")
            ):
                self.claim.finish(request.exit_status)
            else:
                never_ran = not self.state.HasField("init")
                stopped = never_ran and still and self.state.request.process.was_stopped
                self.claim.release(stopped=stopped, never_ran=never_ran)


def _finishes(request: ReleaseRequest) -> bool:
    return request.HasField("exit_status") and not request.interrupted


def _succeeded(outcome: Outcome) -> Outcome:
    """Trouble after a commit does not make the checkpoint any less durable."""
    if outcome.HasField("problem") and not outcome.HasField("checkpoint"):
        raise from_problem(outcome.problem)
    return outcome
