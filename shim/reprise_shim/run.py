"""`reprise run`."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence

from reprise_agent.settings import Settings
from reprise_proto import summaries
from reprise_proto.errors import EXIT_STOPPED, Cause, RepriseError
from reprise_proto.problems import from_problem
from reprise_proto.v1 import agent_pb2 as api
from reprise_proto.v1.record_pb2 import JobDescription
from reprise_shim import inheritance, launch
from reprise_shim.connection import connected
from reprise_shim.naming import default_name
from reprise_shim.scheduler import NoScheduler, Scheduler
from reprise_shim.session import Session, Surroundings
from reprise_shim.signals import Signals
from reprise_shim.slurm import Slurm
from reprise_shim.streams import Streams
from reprise_shim.voice import Voice

_MOST_WRECKS = 3
_REQUEUE_SECONDS = 120


def run(settings: Settings, command: Sequence[str], say: Voice) -> int:
    """Returns the exit status."""
    began = time.monotonic()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it came ignored, no child could be awaited.
    launch.refuse_extra_descriptors(command)
    scheduler: Scheduler = Slurm(os.environ) if os.environ.get("SLURM_JOB_ID") else NoScheduler()
    request = _request(settings, command, scheduler, say)
    with connected(settings, say) as agent:
        around = Surroundings(agent, scheduler, Signals(), say)
        for wrecks in range(1, _MOST_WRECKS + 1):
            scheduled, elapsed = bool(request.description.identity), time.monotonic() - began
            request.pacing.CopyFrom(settings.pacing_policy(scheduled=scheduled, elapsed=elapsed))
            status, end = _run_once(around, request, settings.io_uring)
            if end.ending != api.ReleaseResponse.ENDING_WRECKED:
                break
            _survive_wreck(request, end, wrecks, say)
    if end.ending == api.ReleaseResponse.ENDING_SUPERSEDED:
        raise from_problem(end.problem)
    if end.ending == api.ReleaseResponse.ENDING_STOPPED:
        _leave_stopped(around, request.job.name, end)
        return EXIT_STOPPED
    return status


def _run_once(
    around: Surroundings, request: api.RegisterRequest, io_uring: bool
) -> tuple[int, api.ReleaseResponse]:
    unstartable = launch.why_unstartable(list(map(os.fsdecode, request.description.command)))
    request.continue_only = unstartable is not None
    with contextlib.closing(Session(around, request)) as session:
        told = session.register()
        if told.plan == api.RegisterResponse.PLAN_FINISHED:
            return told.exit_status, api.ReleaseResponse()
        if unstartable and told.plan == api.RegisterResponse.PLAN_NOTHING:
            around.say(unstartable.why)
            return unstartable.status, api.ReleaseResponse()
        continues = told.plan == api.RegisterResponse.PLAN_CONTINUE
        with contextlib.closing(
            Streams(told.channels if continues else None, around.say)
        ) as streams:
            try:
                if continues:
                    session.restore(streams)
                else:
                    session.start(streams, rootless=told.rootless, io_uring=io_uring)
            except RepriseError:
                with contextlib.suppress(RepriseError):  # The first error is the one to tell.
                    session.release(None)
                raise
            status = session.stand_in(streams)
            try:
                return status, session.release(status)
            except RepriseError as error:
                around.say(f"the job's end could not be recorded: {error}")
                return status, api.ReleaseResponse()


def _request(
    settings: Settings, command: Sequence[str], scheduler: Scheduler, say: Voice
) -> api.RegisterRequest:
    try:
        directory = os.getcwdb()
    except FileNotFoundError:
        raise RepriseError("the current folder has been deleted.", "Change to another.") from None
    allocation = scheduler.allocation()
    name = settings.name or default_name(command, directory, allocation)
    try:
        scheduler.check_requeueable()
    except RepriseError as error:
        say(f"{error}\nThe job will be checkpointed and stopped in time all the same.")
    return api.RegisterRequest(
        job=api.JobName(name=name, store=settings.store_location),
        description=JobDescription(
            command=map(os.fsencode, command),
            directory=directory,
            identity=allocation.identity if allocation else "",
            attempt=allocation.attempt if allocation else 0,
        ),
        storage=settings.storage_policy(),
        process=settings.process_policy(),
        fresh=settings.fresh,
        requeued=scheduler.requeued(name),
        devices=inheritance.allocated_devices(),
    )


def _survive_wreck(
    request: api.RegisterRequest, end: api.ReleaseResponse, wrecks: int, say: Voice
) -> None:
    what = f'a checkpoint that failed has wrecked "{request.job.name}": {end.problem.what}'
    if not end.HasField("checkpoint"):
        raise RepriseError(what, "It has no earlier checkpoint to continue from.", Cause.ABORTED)
    if wrecks == _MOST_WRECKS:
        cure = f"That was the {_MOST_WRECKS}rd time. Its checkpoints are kept; try another node."
        raise RepriseError(what, cure, Cause.ABORTED)
    say(f"{what}\nGoing back to its last checkpoint.")
    request.fresh = False


def _leave_stopped(around: Surroundings, name: str, end: api.ReleaseResponse) -> None:
    around.say(
        f'stopped "{name}" ({summaries.in_words(end.checkpoint)}); its next run continues it.',
        "stopped",
        name=name,
        checkpoint=summaries.as_json(end.checkpoint),
    )
    try:
        if end.requeue and around.scheduler.requeue(name):
            # Returning now would let the rest of a batch script run as if the job were done.
            time.sleep(_REQUEUE_SECONDS)
    except RepriseError as error:
        around.say(str(error))
