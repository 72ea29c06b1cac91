"""Doing what a run's state machine asks for. What takes time gets a thread of its own."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import structlog

from reprise_agent.history.claim import Superseded
from reprise_agent.planning.suspensions import watched_for_suspension
from reprise_agent.runs import containers, final_output, membership, undo_log
from reprise_agent.runs import messages as m
from reprise_agent.runs.observer import ending_of
from reprise_agent.runs.reporting import failure, notice
from reprise_agent.runs.results import flush_results
from reprise_agent.runs.run import Run
from reprise_agent.runs.slots import PATIENCE_SECONDS
from reprise_agent.store.background import Background
from reprise_agent.worker.pacing import held_seconds
from reprise_core.linux.processes import Process, resident_bytes
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import to_problem
from reprise_proto.v1.agent_pb2 import Event, ReleaseRequest, ReleaseResponse
from reprise_proto.v1.worker_pb2 import Outcome, WorkerRequest

_CHECKPOINTS_TRIED = 64
"""By a restore. A request must fit in one datagram."""
_END_SECONDS = 60
_REPORT_SECONDS = 2
_LAST_CALL_SECONDS = 10


class Effects:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._killed: list[Process] = []

    def perform(self, effect: m.Effect) -> None:
        run = self._run
        match effect:
            case m.Publish(event):
                run.publish(event)
            case m.Observe(entry, what):
                for text in what.restored.notices if isinstance(what, Outcome) else ():
                    run.reporting.note(notice(text))
                for observer in run.node.observers:
                    if isinstance(what, Outcome):
                        observer.operated(entry, what)
                    else:
                        observer.ended(entry, what)
            case m.Kill():
                self._killed += filter(None, map(Process.find, run.init.tree()))
                with contextlib.suppress(PermissionError):  # A setuid process, without root.
                    run.init.kill_tree()
            case m.Reply():
                pass
            case _:
                self._start(effect)

    def _start(self, effect: m.Slow) -> None:
        work: Callable[[], m.Event | None]
        failed: Callable[[RepriseError], m.Event]
        held = contextlib.ExitStack()
        match effect:
            case m.AwaitSlot(request):
                work = partial(self._await_slot, request)
                failed = partial(m.SlotAnswered, request.id)
            case m.StartWorker(request):
                if isinstance(request, m.Checkpoint):  # Now, before whoever awaited it lets go.
                    held.enter_context(self._run.node.slots.seized(self._run.holder))
                work, failed = partial(self._serve, request), partial(_never_began, request.id)
            case m.AwaitWorker():
                held.enter_context(self._run.node.slots.seized(self._run.holder))
                work, failed = self._await_worker, partial(_never_began, "")
            case m.Undo():
                work, failed = self._undo, partial(_never_began, "")
            case m.Conclude(told):
                work, failed = partial(self._conclude, told), lambda _: m.Concluded()
            case m.Record(told):
                work, failed = partial(self._record, told), m.Recorded
        try:
            threading.Thread(target=self._report, args=(work, failed, held), daemon=True).start()
        except RuntimeError as error:
            held.close()
            self._run.supervisor.post(failed(RepriseError(f"{error}.", cause=Cause.UNAVAILABLE)))

    def _report(
        self,
        work: Callable[[], m.Event | None],
        failed: Callable[[RepriseError], m.Event],
        held: contextlib.ExitStack,
    ) -> None:
        try:
            with held:
                event = work()
        except RepriseError as error:
            event = failed(error)
        except Exception as error:
            structlog.get_logger().exception("effect failed", job=self._run.name)
            event = failed(RepriseError(f"unexpected error: {error!r}.", cause=Cause.INTERNAL))
        if event:
            self._run.supervisor.post(event)

    def _await_slot(self, request: m.Checkpoint) -> None:
        run, node = self._run, self._run.node
        node.check_quota(run.user, run.entry.request)
        patience = math.inf if request.reason == "periodic" else PATIENCE_SECONDS

        def needless() -> bool:
            return request not in run.state.requests

        with node.slots.awaited(run.holder, needless, patience) as granted:
            if granted:
                run.supervisor.post(m.SlotAnswered(request.id)).result()

    def _serve(self, request: m.Checkpoint | m.Trial | m.Restore) -> m.WorkerEnded:
        run, work = self._run, WorkerRequest(operation_id=request.id)
        with run.journal.locked() as lock:
            if isinstance(request, m.Restore):
                work.restore.CopyFrom(WorkerRequest.Restore(descriptors=request.descriptors))
                outcome = self._carry_out(work, [lock, *request.descriptors.values()])
                if outcome.HasField("init") and run.entry.checkpoints:
                    run.forecaster.continued(run.entry.checkpoints[0])
            elif isinstance(request, m.Trial):
                work.trial.SetInParent()
                outcome = self._carry_out(work, [lock])
            else:
                outcome = self._checkpoint(request, work, lock)
        if not outcome.ending:
            with contextlib.suppress(OSError):
                run.node.workers.warm_up()
        return self._ended(outcome)

    def _checkpoint(self, request: m.Checkpoint, work: WorkerRequest, lock: int) -> Outcome:
        run, began = self._run, time.monotonic()
        likely = run.forecaster.forecast(resident_bytes(run.init.tree()), began).likely
        work.checkpoint.reason, work.checkpoint.follows = request.reason, request.follows
        work.checkpoint.predicted_seconds = likely.seconds
        work.checkpoint.setup_seconds = likely.setup
        work.checkpoint.expected_bytes = likely.bytes
        with watched_for_suspension(run.init.pid) as suspended:
            outcome = self._carry_out(work, [lock])
        if outcome.HasField("checkpoint"):
            own = outcome.own_part if run.in_group else outcome.checkpoint
            run.forecaster.learn_change(own, began)
            if not suspended.is_set():
                with contextlib.suppress(OSError):  # The outcome matters more.
                    run.forecaster.learn_speeds(own, held_seconds(run.journal, request.id))
        return outcome

    def _await_worker(self) -> m.WorkerEnded:
        """It holds the journal's lock."""
        with self._run.journal.locked():
            return self._ended(self._run.journal.outcome())

    def _undo(self) -> m.WorkerEnded:
        run, outcome = self._run, Outcome()
        with run.journal.locked() as lock:
            if not run.entry.HasField("init") and (keeper := run.journal.keeper()).alive():
                keeper.kill_tree()  # Its worker died in the last step, and a retry would make two.
                keeper.wait(_END_SECONDS)
            if run.journal.needs_undoing():
                work = WorkerRequest(
                    operation_id=f"undo-{time.time_ns()}", thaw=WorkerRequest.Thaw()
                )
                outcome = self._carry_out(work, [lock])
        return self._ended(outcome)

    def _ended(self, outcome: Outcome) -> m.WorkerEnded:
        journal, began = self._run.journal, self._run.entry.HasField("init")
        stray = not (began or outcome.HasField("init")) and journal.keeper().alive()
        return m.WorkerEnded(outcome, stray or journal.needs_undoing())

    def _carry_out(self, work: WorkerRequest, descriptors: Sequence[int]) -> Outcome:
        run = self._run
        work.run.CopyFrom(run.entry)
        work.run.request.ClearField("description")  # A command line can be megabytes long.
        del work.run.checkpoints[_CHECKPOINTS_TRIED:]
        work.folder = str(run.journal.folder)
        run.node.configure(work)

        def relay(event: Event) -> None:
            event.operation_id, event.stopping = work.operation_id, bool(run.state.stop)
            run.publish(event)

        status = run.node.workers.carry_out(work, descriptors, relay)
        if (outcome := run.journal.outcome()).operation_id != work.operation_id:
            died = RepriseError(f"its worker died with status {status}.", cause=Cause.INTERNAL)
            outcome = Outcome(operation_id=work.operation_id, problem=to_problem(died))
            outcome.thawed, outcome.tried = work.HasField("thaw"), work.HasField("trial")
            run.journal.save_outcome(outcome)
        return outcome

    def _conclude(self, told: ReleaseRequest) -> m.Concluded:
        run = self._run
        if not _finishes(told):
            return m.Concluded()
        failed = run.in_group and told.exit_status
        if failed and (loss := membership.await_loss(run.mailbox, run.node.settings.heartbeat)):
            return m.Concluded(peer_loss=loss)
        at_stake = run.entry.checkpoints or run.journal.failed_syncs()
        lost = flush_results(run.job) if at_stake else None
        return m.Concluded(lost_results=None if told.exit_status else lost)

    def _record(self, told: ReleaseRequest | None) -> m.Recorded:
        run, ending = self._run, self._run.entry.ending
        containers.close_all(run)
        if told is not None and run.in_group and not run.entry.released:
            membership.leave(run.mailbox, ending, told)
        # No file of a job that is recorded as stopped is cut back, unless it has several parts.
        still = run.in_group or not run.journal.may_have_run()
        own = ending.ending == ReleaseResponse.ENDING_OWN and not ending.HasField("problem")
        reporting = Background(partial(self._finish_report, told or ReleaseRequest()))
        reporting.wait(_REPORT_SECONDS)
        with contextlib.suppress(Superseded):
            if ending.ending == ReleaseResponse.ENDING_STOPPED:
                run.claim.release(stopped=still, requeued=ending.requeue)
            elif own and told is not None and _finishes(told):
                if not run.entry.released and run.entry.request.description.identity:
                    final_output.keep(run.claim.folder, run.job)
                run.claim.finish(told.exit_status)
                undo_log.prune(run)
            else:
                self._await_killed()
                undo_log.note_failed_syncs(run)
                never_ran = not run.entry.HasField("init")
                stopped = never_ran and still and run.entry.request.process.was_stopped
                run.claim.release(stopped=stopped, never_ran=never_ran)
        return m.Recorded()

    def _finish_report(self, told: ReleaseRequest) -> None:
        run, ending = self._run, self._run.entry.ending
        if ending.ending == ReleaseResponse.ENDING_SUPERSEDED and not ending.requeue:
            return  # It may have been removed.
        for text in filter(
            None, (told.why, f"{ending.problem.what}\n{ending.problem.cure}".strip())
        ):
            run.reporting.note(failure(text))
        status = told.exit_status if told.HasField("exit_status") else None
        run.reporting.save(run.claim.folder, ending_of(run.entry, told), status)

    def _await_killed(self) -> None:
        """Each may yet finish a call, and what changes after the record is taken for another's."""
        deadline = time.monotonic() + _LAST_CALL_SECONDS
        for process in self._killed:
            process.wait(deadline - time.monotonic())


def _never_began(operation_id: str, error: RepriseError) -> m.WorkerEnded:
    """Without an id it was to settle the journal, which the next request tries again."""
    outcome = Outcome(operation_id=operation_id, problem=to_problem(error))
    return m.WorkerEnded(outcome, unsettled=True)


def _finishes(told: ReleaseRequest) -> bool:
    return told.HasField("exit_status") and not told.interrupted
