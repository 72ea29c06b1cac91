"""`reprise rm`."""

from reprise_cli import options
from reprise_cli.report import print_json
from reprise_core.settings import load_settings


def rm(
    name: options.Name,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Remove a job that is not running, with its checkpoints and what `undone` lists."""
    from reprise_proto.v1.agent_pb2 import RemoveRequest
    from reprise_shim import job_requests

    settings = load_settings(config, name=name, store=store, as_json=as_json)
    request = RemoveRequest(job=job_requests.job_name(settings, store))
    job_requests.ask(settings, lambda agent: agent.call(agent.stub.Remove, request))
    if settings.as_json:
        print_json({"name": request.job.name, "removed": True})
    else:
        print(f'Removed "{request.job.name}".')
