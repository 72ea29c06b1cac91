"""`reprise history`."""

import time
from pathlib import Path
from typing import Annotated

from reprise_cli import options, report
from reprise_core.settings import load_settings
from reprise_proto.errors import RepriseError


def history(
    name: options.Name,
    html: Annotated[Path | None, options.flag("FILE", "Also draw it as a timeline.")] = None,
    as_user: options.Owner = None,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Tell a job's story: its slices, checkpoints, restores, crashes and refusals, and its log."""
    from reprise_cli.selection import uid_of
    from reprise_cli.story import page, slices, text
    from reprise_proto.v1.agent_pb2 import HistoryRequest, JobName
    from reprise_shim import job_requests
    from reprise_shim.progress import waiting
    from reprise_shim.reporter import Reporter

    settings = load_settings(config, name=name, store=store, as_json=as_json)
    owner = uid_of(as_user)
    with waiting("reading the store"):
        request = HistoryRequest(job=job_requests.job_name(settings, store))
        request.job.MergeFrom(JobName(owner=owner))
        told = job_requests.ask_about(
            settings, request.job, lambda agent: agent.call(agent.stub.History, request)
        )
    found = slices.slices_of(told, time.time())
    if html:
        try:
            html.write_text(page.page(told, found), "utf-8")
        except OSError as error:
            raise RepriseError(f"cannot write {html}: {error.strerror}.") from None
        Reporter(settings.as_json)(f"wrote {html}.")
    if settings.as_json:
        job = report.job_json(told.job, report.slurm_states([told.job]).get(told.job.name))
        report.print_json(job | {"history": list(map(text.as_json, found))})
    else:
        print(*text.lines(told, found), sep="\n")
