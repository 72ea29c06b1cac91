"""`reprise checkpoint`."""

from typing import Annotated

import typer

from reprise_cli import options
from reprise_cli.report import print_json
from reprise_core.settings import load_settings
from reprise_proto.errors import RepriseError


def checkpoint(
    name: options.Name,
    stop: Annotated[bool | None, typer.Option(help="Then end the job, with status 85.")] = None,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Checkpoint a running job, on any node. Returns once the checkpoint is durable."""
    from reprise_proto import summaries
    from reprise_shim import job_requests

    settings = load_settings(config, name=name, stop=stop, store=store, as_json=as_json)
    job = job_requests.job_name(settings, store)
    name = job.name
    try:
        done = job_requests.checkpoint(settings, job)
    except RepriseError as error:
        raise RepriseError(f'"{name}" was not checkpointed: {error.what}', error.cure) from None
    if settings.as_json:
        summary = summaries.as_json(done.checkpoint)
        print_json({"name": name, "stopped": done.stopped, "checkpoint": summary})
    else:
        verb = "Stopped" if done.stopped else "Saved"
        print(f'{verb} "{name}": {summaries.in_words(done.checkpoint)}.')
