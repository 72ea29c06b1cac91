"""What the shim tells the agent about the job."""

import os
from collections.abc import Sequence

from reprise_core.settings import Settings
from reprise_proto.errors import RepriseError
from reprise_proto.v1 import agent_pb2 as api
from reprise_proto.v1.record_pb2 import JobDescription
from reprise_shim import job_env
from reprise_shim.naming import default_name
from reprise_shim.scheduler import Allocation, Scheduler


def request_for(
    settings: Settings, command: Sequence[str], scheduler: Scheduler, allocation: Allocation | None
) -> api.RegisterRequest:
    try:
        directory = os.getcwdb()
    except FileNotFoundError:
        raise RepriseError("the current folder has been deleted.", "Change to another.") from None
    if settings.part and not settings.name:
        raise RepriseError(
            "the parts of a job find each other by its name.", "Give all one --name."
        )
    name = settings.name or default_name(
        command or [f"from-{settings.source}"], directory, allocation
    )
    description = JobDescription(
        command=map(os.fsencode, command),
        directory=directory,
        scheduling=settings.scheduling(scheduled=allocation is not None),
    )
    if allocation:
        description.identity, description.attempt = allocation.identity, allocation.attempt
        description.scheduling.scheduler = allocation.scheduler
        description.scheduling.job_id = allocation.job_id
    return api.RegisterRequest(
        job=api.JobName(name=name, store=settings.store_location),
        description=description,
        storage=settings.storage_policy(),
        process=settings.process_policy(),
        fresh=settings.fresh,
        requeued=scheduler.requeued(name),
        devices=job_env.allocated_devices(),
        portable=settings.portable,
        source=settings.source or "",
        group=settings.membership(scheduler.node_name),
    )
