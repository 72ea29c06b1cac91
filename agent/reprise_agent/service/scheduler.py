"""The calls for schedulers. They reach every user's jobs, each with its own user's rights."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from reprise_agent.runs import victims
from reprise_agent.runs.drain import because
from reprise_agent.runs.events import CHATTER
from reprise_agent.runs.fitting import check_fit
from reprise_agent.runs.overview import as_live_job
from reprise_agent.runs.registry import Registry
from reprise_agent.runs.run import SCHEDULERS_OWN, Run
from reprise_agent.service.bounds import check_bounds
from reprise_agent.service.calls import Call, Context, answering
from reprise_agent.service.operations import Operations, Work
from reprise_agent.service.peer_auth import PeerAuth
from reprise_agent.store.background import Background
from reprise_core.options.api import Role
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1 import scheduler_pb2 as api
from reprise_proto.v1.agent_pb2 import CheckpointResponse, Event, VictimsRequest, VictimsResponse
from reprise_proto.v1.scheduler_pb2_grpc import SchedulerServicer

_LOOK_SECONDS = 0.1

M = TypeVar("M", bound=Message)
Acting = (
    api.SetJobDeadlineRequest | api.CheckpointJobRequest | api.DrainRequest | api.UndrainRequest
)


class Gate(Protocol):
    def __call__(self, call: Call, role: Role) -> str:
        """The caller's name, if it has that role at this moment."""


@dataclass(frozen=True)
class RootOnly:
    auth: PeerAuth

    def __call__(self, call: Call, role: Role) -> str:
        if not call.caller:
            with call.through(self.auth) as caller:
                if caller.user.uid:
                    raise RepriseError(
                        "only root may make a scheduler's calls on the agent's socket.",
                        "Use sudo, or a certificate and the agent's port.",
                        Cause.PERMISSION_DENIED,
                    )
        return "root"


@dataclass(frozen=True)
class _Asker:
    name: str
    context: Context
    admit: Callable[[], str]

    def check(self) -> None:
        """A long call ends when its deadline passes, it is cancelled, or its caller's rights do."""
        if not self.context.is_active():
            late = self.context.time_remaining() <= 0
            cause = Cause.DEADLINE_EXCEEDED if late else Cause.CANCELLED
            raise RepriseError("the caller has stopped waiting.", cause=cause)
        self.admit()

    def wait(self, done_within: Callable[[float], bool]) -> None:
        while not done_within(_LOOK_SECONDS):
            self.check()


def operations_of(registry: Registry) -> Operations:
    """Goes on with those that the last agent left."""

    def resume(resumption: bytes) -> Work:
        request = api.CheckpointJobRequest.FromString(resumption)
        return Work(lambda: _checkpoint(_find(registry.runs, request.job), request), resumption)

    return Operations(registry.node.settings.runtime_dir / "operations", resume)


class Scheduler(SchedulerServicer):
    def __init__(self, registry: Registry, operations: Operations, gate: Gate) -> None:
        self._registry = registry
        self._node = registry.node
        self._operations = operations
        self._gate = gate

    def ListJobs(self, request: api.ListJobsRequest, context: Context) -> api.ListJobsResponse:
        with self._called(request, context, "viewer"):
            cursor, everyone = self._node.events.cursor(), not request.HasField("owner")
            runs = (
                run for run in self._registry.present if everyone or run.user.uid == request.owner
            )
            return api.ListJobsResponse(
                node=self._node.name,
                jobs=map(as_live_job, runs),
                draining=self._node.drain.state,
                cursor=cursor,
            )

    def RankVictims(self, request: VictimsRequest, context: Context) -> VictimsResponse:
        with self._called(request, context, "viewer", "RankVictims"):
            return VictimsResponse(victims=victims.ranked(self._registry.runs))

    def CheckFit(self, request: api.CheckFitRequest, context: Context) -> api.CheckFitResponse:
        elsewhere = request.store.rstrip("/") not in (
            "",
            (self._node.settings.store or "").rstrip("/"),
        )
        with self._called(request, context, "operator" if elsewhere else "viewer") as asker:
            checking = Background(partial(check_fit, self._node, request, elsewhere))
            asker.wait(checking.wait)
            return checking.result()

    def WatchEvents(
        self, request: api.WatchEventsRequest, context: Context
    ) -> Iterator[api.WatchEventsResponse]:
        with self._called(request, context, "viewer") as asker:
            events = self._node.events.after(request.cursor, asker.check)
            context.send_initial_metadata(())
            for event, cursor in events:
                if _concerns(request, event):
                    yield api.WatchEventsResponse(event=event, cursor=cursor)

    def SetJobDeadline(
        self, request: api.SetJobDeadlineRequest, context: Context
    ) -> api.SetJobDeadlineResponse:
        def impose() -> api.SetJobDeadlineResponse:
            run = self._named(request.job)
            left = request.seconds_left if request.HasField("seconds_left") else None
            run.set_deadline(left, "imposed_deadline")
            return api.SetJobDeadlineResponse(job=as_live_job(run))

        with self._called(request, context, "operator") as asker:
            return self._once(asker, request, lambda: Work(impose), api.SetJobDeadlineResponse)

    def CheckpointJob(
        self, request: api.CheckpointJobRequest, context: Context
    ) -> CheckpointResponse:
        def prepare() -> Work:
            if request.requeue and not request.stop:
                raise RepriseError("requeue needs stop.", cause=Cause.INVALID_ARGUMENT)
            run = self._named(request.job)
            return Work(partial(_checkpoint, run, request), request.SerializeToString())

        with self._called(request, context, "operator") as asker:
            return self._once(asker, request, prepare, CheckpointResponse)

    def Drain(self, request: api.DrainRequest, context: Context) -> api.DrainResponse:
        with self._called(request, context, "operator") as asker:
            waits, request.wait = request.wait, False  # A repeat may differ in that.
            drain = partial(self._drain, request, asker.name)
            draining = self._once(asker, request, lambda: Work(drain), api.Draining)
            if waits:
                asker.wait(self._is_empty_within)
            return api.DrainResponse(
                draining=draining, jobs=map(as_live_job, self._registry.present)
            )

    def Undrain(self, request: api.UndrainRequest, context: Context) -> api.UndrainResponse:
        with self._called(request, context, "operator") as asker:
            return self._once(asker, request, lambda: Work(self._undrain), api.UndrainResponse)

    def _drain(self, request: api.DrainRequest, caller: str) -> api.Draining:
        state = api.Draining(reason=request.reason, caller=caller, since=time.time())
        if request.HasField("seconds_left"):
            state.deadline = state.since + request.seconds_left
        for run in [] if self._node.drain.state else self._registry.present:
            run.say(f'"{run.name}" will be stopped: {self._node.name} is drained{because(state)}.')
        self._node.drain.begin(state)
        self._node.events.publish(Event(kind=Event.KIND_DRAINING, text=state.reason))
        return state

    def _undrain(self) -> api.UndrainResponse:
        if self._node.drain.state:
            self._node.drain.end()
            self._node.events.publish(Event(kind=Event.KIND_UNDRAINED))
        return api.UndrainResponse()

    def _is_empty_within(self, seconds: float) -> bool:
        if not self._node.drain.state:
            raise RepriseError(f"{self._node.name} is no longer drained.", cause=Cause.ABORTED)
        if not (empty := self._registry.empty):
            time.sleep(seconds)
        return empty

    def _named(self, job: api.JobRef) -> Run:
        """Completes `job`, so that it stays this run."""
        run = _find(self._registry.present, job)
        job.name, job.run_id = run.name, run.id
        return run

    def _once(
        self, asker: _Asker, request: Acting, prepare: Callable[[], Work], kind: type[M]
    ) -> M:
        request.operation_id = request.operation_id or str(uuid.uuid4())
        return kind.FromString(
            self._operations.once(request.operation_id, request, prepare, asker.wait)
        )

    @contextlib.contextmanager
    def _called(
        self, request: Message, context: Context, role: Role, method: str = ""
    ) -> Iterator[_Asker]:
        with answering(request, context, method) as call:
            admit = partial(self._gate, call, role)
            asker = _Asker(admit(), context, admit)
            check_bounds(request)
            asker.check()
            yield asker


def _checkpoint(run: Run, request: api.CheckpointJobRequest) -> CheckpointResponse:
    reason = "preempted" if request.requeue else "request"
    return run.checkpoint(SCHEDULERS_OWN + request.operation_id, reason, stop=request.stop)


def _find(runs: list[Run], job: api.JobRef) -> Run:
    if not (job.name or job.run_id):
        raise RepriseError("job needs a name or a run_id.", cause=Cause.INVALID_ARGUMENT)
    found = [
        run
        for run in runs
        if run.user.uid == job.owner and job.name in ("", run.name) and job.run_id in ("", run.id)
    ]
    called = " as ".join(f'"{word}"' for word in (job.name, job.run_id) if word)
    if not found:
        what = f"user {job.owner} has no job {called} on this node."
        raise RepriseError(what, "ListJobs names those that are here.", Cause.NOT_FOUND)
    if len(found) > 1:
        what = f"user {job.owner} has several runs of {called} on this node."
        raise RepriseError(what, "Say which with run_id.", Cause.INVALID_ARGUMENT)
    return found[0]


def _concerns(request: api.WatchEventsRequest, event: Event) -> bool:
    if not event.name:  # It is about the node.
        return True
    owned = not request.HasField("owner") or request.owner == event.owner
    return (
        owned
        and request.name in ("", event.name)
        and (request.progress or event.kind not in CHATTER)
    )
