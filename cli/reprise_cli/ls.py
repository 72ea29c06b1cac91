"""`reprise ls`."""

import os
from typing import Annotated

import typer

from reprise_cli import options, report

_HEADINGS: tuple[str, ...] = (
    *("NAME", "JOB", "STATE", "NODE", "SLICES", "LAST CHECKPOINT", "AT RISK"),
    *("SIZE", "STORED", "COMMAND"),
)


def ls(
    store: options.Store = None,
    stranded_by: Annotated[
        str | None,
        typer.Option(
            metavar="DRIVER",
            help="Only jobs that this NVIDIA driver could not continue. For root, everyone's.",
        ),
    ] = None,
    all_users: Annotated[
        bool | None, typer.Option("--all-users", help="For root: everyone's jobs.")
    ] = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """List your jobs in the store."""
    from reprise_agent.settings import load_settings
    from reprise_proto.errors import RepriseError
    from reprise_proto.units import format_size
    from reprise_proto.v1.agent_pb2 import ListRequest
    from reprise_shim.asking import ask

    settings = load_settings(
        config, store=store, stranded_by=stranded_by, all_users=all_users, as_json=as_json
    )
    location = settings.store_location
    absent = os.path.isabs(location) and not os.path.isdir(location)
    if settings.stranded_by and absent:
        # An empty list would pass for an all-clear.
        raise RepriseError(f"there is no store at {location}.", "Name it with --store.")
    request = ListRequest(
        store=settings.store_location,
        stranded_by_driver=settings.stranded_by or "",
        all_users=settings.all_users,
    )
    jobs = ask(settings, lambda agent: agent.call(agent.stub.List, request)).jobs
    in_slurm = report.slurm_states(jobs)
    if settings.as_json:
        listed = [report.job_json(job, in_slurm.get(job.name)) for job in jobs]
        report.print_json({"store": request.store, "jobs": listed})
        return
    if not jobs:
        why = ", which does not exist" * absent
        print(f"No {'stranded ' if settings.stranded_by else ''}jobs in {request.store}{why}.")
        return
    rows = [_HEADINGS]
    for job in jobs:
        last = job.checkpoints[0] if job.checkpoints else None
        rows.append(
            (
                job.name,
                f"{job.description.scheduling.job_id} {in_slurm.get(job.name, '')}".strip() or "-",
                *(report.state_in_words(job), job.node, str(report.slices_of(job))),
                report.ago(last.created) if last else "-",
                report.at_risk(job),
                format_size(last.logical_bytes) if last else "-",
                format_size(report.stored_bytes(job)) if last else "-",
                report.command_of(job)[:60],
            )
        )
    scheduled = any(job.description.scheduling.job_id for job in jobs)
    report.print_table(rows if scheduled else [(row[0], *row[2:]) for row in rows])
    for job in jobs:
        for problem in job.problems:
            print(report.indented(f"{job.name} (uid {job.owner}): {problem.what}"))
