"""Having a worker restore a stored checkpoint in isolation. No run is made, and nothing claimed."""

import uuid
from collections.abc import Callable

from reprise_agent.journal import Journal, identity_of
from reprise_agent.runs.node import Caller, Node
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import from_problem
from reprise_proto.v1.agent_pb2 import Event, Job, JobName, RehearseRequest
from reprise_proto.v1.rehearsal_pb2 import Rehearsal
from reprise_proto.v1.worker_pb2 import WorkerRequest

LONGEST_RUN = 3600


def rehearse(
    node: Node,
    caller: Caller,
    job: Job,
    request: RehearseRequest,
    when_over: Callable[[Callable[[], None]], bool],
) -> Rehearsal:
    """`when_over` takes what to do when the call ends, and returns False if it has."""
    if not 0 <= request.run_seconds <= LONGEST_RUN:
        raise RepriseError(
            f"a drill's copy may run for at most {LONGEST_RUN} s.",
            "Lower --run-for.",
            Cause.INVALID_ARGUMENT,
        )
    if not job.checkpoints:
        return Rehearsal(verdict=Rehearsal.VERDICT_INCONCLUSIVE, why="It has no checkpoint.")
    work = _work(node, caller, job, request)
    journal = Journal(node.settings.runtime_dir / "rehearsals" / str(caller.user.uid))
    journal.folder.parent.mkdir(0o700, exist_ok=True)
    journal.folder.mkdir(exist_ok=True)
    work.folder = str(journal.folder)

    def relay(event: Event) -> None:
        event.owner, event.name, event.operation_id = caller.user.uid, job.name, "rehearse"
        node.events.publish(event)

    with journal.locked() as lock:
        if not when_over(lambda: journal.save_stop(work.operation_id)):
            raise RepriseError("the drill was cancelled.", cause=Cause.ABORTED)
        status = node.workers.carry_out(work, [lock], relay)
        outcome = journal.outcome()
    if outcome.operation_id != work.operation_id:
        raise RepriseError(f"the drill's worker died with status {status}.", cause=Cause.INTERNAL)
    if outcome.HasField("problem"):
        raise from_problem(outcome.problem)
    return outcome.rehearsal


def _work(node: Node, caller: Caller, job: Job, request: RehearseRequest) -> WorkerRequest:
    work = WorkerRequest(operation_id=str(uuid.uuid4()))
    work.rehearse.run_seconds = request.run_seconds
    node.configure(work)
    run = work.run
    run.uid, run.gid = caller.user.uid, caller.user.gid
    run.groups.extend(caller.user.groups)
    run.shim.CopyFrom(identity_of(caller.process))
    run.checkpoints.append(job.checkpoints[0])
    run.request.job.CopyFrom(JobName(name=job.name, store=job.store))
    run.request.pacing.CopyFrom(request.pacing)
    return work
