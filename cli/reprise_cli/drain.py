"""`reprise agent drain` and `undrain`."""

from typing import Annotated

import typer

from reprise_cli import options

_LONGEST_STOP_SECONDS = 3600


def drain(
    context: typer.Context,
    reason: Annotated[str, typer.Argument(help="What users are told.")] = "",
    within: Annotated[
        str | None, typer.Option(metavar="TIME", help="Let jobs work on as long as this allows.")
    ] = None,
    config: options.Config = None,
) -> None:
    """Checkpoint and stop this node's jobs, and take no more. Returns once none is left."""
    from reprise_core.settings import load_settings
    from reprise_proto.scheduler import Scheduler
    from reprise_shim.reporter import Reporter

    settings, say = load_settings(config or context.obj, within=within), Reporter()
    with Scheduler.local(settings.runtime_dir) as node:
        listed = node.jobs()
        say(f"draining {listed.node}. Jobs to stop: {len(listed.jobs)}.")
        timeout = (settings.within or 0) + _LONGEST_STOP_SECONDS
        node.drain(reason, settings.within, wait=True, timeout=timeout)
    say(f"{listed.node} has no jobs, and takes none until `reprise agent undrain`.")


def undrain(context: typer.Context, config: options.Config = None) -> None:
    """Let this node take jobs again."""
    from reprise_core.settings import load_settings
    from reprise_proto.scheduler import Scheduler
    from reprise_shim.reporter import Reporter

    with Scheduler.local(load_settings(config or context.obj).runtime_dir) as node:
        node.undrain()
        Reporter()(f"{node.jobs().node} takes jobs.")
