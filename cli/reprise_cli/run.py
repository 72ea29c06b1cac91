"""`reprise run`."""

from typing import Annotated

import typer

from reprise_cli import options


def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- CMD...")] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What to know the job by.")
    ] = None,
    store: options.Store = None,
    time_limit: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Checkpoint and stop within this, such as 2h."),
    ] = None,
    grace: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The least time to leave before a scheduler's deadline."),
    ] = None,
    every: Annotated[
        str | None,
        typer.Option(metavar="TIME|auto|never", help="Checkpoint this often, and go on."),
    ] = None,
    max_bandwidth: options.MaxBandwidth = None,
    fresh: Annotated[
        bool | None, typer.Option(help="Drop the job's checkpoints and start from zero.")
    ] = None,
    io_uring: Annotated[
        bool | None,
        typer.Option(help="Allow io_uring and setuid programs. A ring cannot be saved."),
    ] = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Start CMD, or continue it if it has a checkpoint.

    Exits with the job's status, or 85 if it was checkpointed and stopped, or 125 if Reprise failed.
    """
    from reprise_agent.settings import load_settings
    from reprise_proto.errors import EXIT_REFUSED, RepriseError
    from reprise_shim import run as shim
    from reprise_shim.voice import Voice

    settings = load_settings(
        config,
        name=name,
        store=store,
        time_limit=time_limit,
        grace=grace,
        every=every,
        max_bandwidth=max_bandwidth,
        fresh=fresh,
        io_uring=io_uring,
        as_json=as_json,
    )
    say = Voice(settings.as_json)
    try:
        if not command:
            raise RepriseError("there is no command to run.", "Try: reprise run -- python train.py")
        status = shim.run(settings, command, say)
    except RepriseError as error:
        say(str(error), "error")
        status = EXIT_REFUSED
    raise typer.Exit(status)
