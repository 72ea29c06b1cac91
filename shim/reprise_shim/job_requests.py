"""Asking about a job from outside it, wherever its agent is."""

import contextlib
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from reprise_core.settings import Settings
from reprise_proto.client import Client, Unreachable
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1 import agent_pb2 as api
from reprise_shim.connection import Connection, connected, own_agents
from reprise_shim.job_env import allocated_devices
from reprise_shim.progress import Progress
from reprise_shim.reporter import Reporter

Answer = TypeVar("Answer")
_JOB_ID = re.compile(r"[0-9]+(_[0-9]+)?")
_MOST_NAMED = 10
_PATIENCE_SECONDS = 10
"""A person is waiting, and unlike a job can try again."""


def job_name(settings: Settings, store_flag: str | None) -> api.JobName:
    """Without --store, a job that runs on this node is found whatever its store."""
    name, store = settings.name or "", settings.store_location
    if _JOB_ID.fullmatch(name):
        request = api.ListRequest(store=store)
        listed = ask(settings, lambda agent: agent.call(agent.stub.List, request))
        name = name_for(name, listed.jobs)
    return api.JobName(name=name, store=store if store_flag else "", default_store=store)


def ids_of(job: api.Job) -> tuple[str, str]:
    """The scheduler's for it, and for its array."""
    own = job.description.scheduling.job_id
    return own, own.partition("_")[0]


def name_for(job_id: str, jobs: Sequence[api.Job]) -> str:
    """The job that the scheduler knows by this id. One that has it for a name comes first."""
    names = [job.name for job in jobs if job_id in ids_of(job)]
    if not names or any(job.name == job_id for job in jobs):
        return job_id
    if len(names) > 1:
        more = ", ..." if names[_MOST_NAMED:] else "."
        raise RepriseError(
            f"{len(names)} jobs have the id {job_id}: {', '.join(names[:_MOST_NAMED])}{more}",
            "Say which by its name, or as ID_TASK in an array.",
            Cause.INVALID_ARGUMENT,
        )
    return names[0]


def ask(settings: Settings, question: Callable[[Connection], Answer]) -> Answer:
    wait = min(settings.agent_wait, _PATIENCE_SECONDS)
    with connected(settings.replace(agent_wait=wait), Reporter()) as agent:
        return question(agent)


def ask_about(
    settings: Settings, job: api.JobName, question: Callable[[Connection], Answer]
) -> Answer:
    """Asks the job's own agent, if it has one on this node."""
    folder = _agent_running(settings, job)
    if folder is None:
        return ask(settings, question)
    with Client(folder) as client:
        return question(Connection(client, _PATIENCE_SECONDS, Reporter()))


def checkpoint(settings: Settings, job: api.JobName) -> api.CheckpointResponse:
    request = api.CheckpointRequest(job=job, operation_id=str(uuid.uuid4()), stop=settings.stop)

    def question(agent: Connection) -> api.CheckpointResponse:
        with showing(settings, agent, "saving", job.name):
            return agent.call(agent.stub.Checkpoint, request)

    return ask_about(settings, job, question)


def verify(settings: Settings, job: api.JobName) -> api.VerifyResponse:
    def question(agent: Connection) -> api.VerifyResponse:
        with showing(settings, agent, "verifying", job.name, "verify"):
            return agent.call(agent.stub.Verify, api.VerifyRequest(job=job))

    return ask(settings, question)


@contextlib.contextmanager
def showing(
    settings: Settings, agent: Connection, doing: str, name: str, operation_id: str = ""
) -> Iterator[None]:
    """The progress of that operation on a job, or of any."""

    def follow(progress: Progress) -> None:
        with contextlib.suppress(RepriseError, ValueError):  # The latter: the channel closed.
            for event in agent.client.events(api.EventsRequest(name=name)):
                if event.owner == os.getuid() and operation_id in ("", event.operation_id):
                    progress.hear(event)

    with contextlib.closing(Progress(f'{doing} "{name}"', Reporter(settings.as_json))) as progress:
        threading.Thread(target=follow, args=[progress], daemon=True).start()
        yield


def inspect(settings: Settings, job: api.JobName) -> api.InspectResponse:
    request = api.InspectRequest(job=job)
    return ask_about(settings, job, lambda agent: agent.call(agent.stub.Inspect, request))


def status(settings: Settings, job: api.JobName) -> api.StatusResponse:
    request = api.StatusRequest(job=job, devices=allocated_devices())
    return ask_about(settings, job, lambda agent: agent.call(agent.stub.Status, request))


def _agent_running(settings: Settings, job: api.JobName) -> Path | None:
    """Without a site, each job has an agent of its own."""
    found, request = {}, api.StatusRequest(job=job, this_node_only=True)
    for folder in own_agents(settings):
        with Client(folder) as client:
            try:
                running = client.call(client.stub.Status, request, _PATIENCE_SECONDS).job
                found[running.store] = folder
            except RepriseError as error:
                if not isinstance(error, Unreachable) and error.cause is not Cause.NOT_FOUND:
                    raise
    if len(found) > 1 and job.default_store not in found:
        raise RepriseError(
            f'several jobs named "{job.name}" run here, with the stores {" and ".join(found)}.',
            "Say which with --store.",
            Cause.INVALID_ARGUMENT,
        )
    return found.get(job.default_store) or next(iter(found.values()), None)
