"""`reprise run`."""

from typing import Annotated

import typer

from reprise_cli import options
from reprise_core.settings import load_settings
from reprise_proto.errors import EXIT_REFUSED, RepriseError
from reprise_shim.reporter import Reporter


@options.with_run_flags
def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- CMD...")] = None,
    config: options.Config = None,
    as_json: options.Json = None,
    **flags: object,
) -> None:
    """Start CMD, or continue it if it has a checkpoint.

    Exits with the job's status, or 85 if it was checkpointed and stopped, or 125 if Reprise failed.
    """
    from reprise_shim import run as shim
    from reprise_shim.slurm import batch

    say = Reporter(bool(as_json))
    try:
        settings = load_settings(config, as_json=as_json, **flags)
        say = Reporter(settings.as_json)
        if not command and not settings.source:
            raise RepriseError("there is no command to run.", "Try: reprise run -- python train.py")
        batch.run_plainly_if_within(settings, command or [])
        status = shim.run(settings, command or [], say)
    except RepriseError as error:
        say(str(error), "error")
        status = EXIT_REFUSED
    raise typer.Exit(status)
