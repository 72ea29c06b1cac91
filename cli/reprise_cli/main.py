"""The `reprise` command."""

import sys
from typing import Annotated

import typer

from reprise_cli import (
    agent,
    calibrate,
    checkpoint,
    compare,
    doctor,
    drill,
    inject,
    ls,
    rm,
    run,
    sbatch,
    screen,
    setup,
    show,
    verify,
)
from reprise_proto.errors import EXIT_REFUSED, RepriseError

# The first word that is not an option begins the job's command, whose options are its own.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}
_USAGE_ERROR = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=_TAKES_A_COMMAND)(run.run)
app.command(context_settings=sbatch.CONTEXT)(sbatch.sbatch)
app.command()(inject.inject)
for verb in (checkpoint.checkpoint, ls.ls, show.show, verify.verify, rm.rm):
    app.command()(verb)
app.command(context_settings=_TAKES_A_COMMAND)(drill.drill)
for advice in (calibrate.calibrate, screen.screen, compare.compare):
    app.command()(advice)
app.command()(setup.setup)
app.command()(doctor.doctor)
app.add_typer(agent.app, name="agent")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"reprise {version('reprise-agent')}")
        raise typer.Exit


@app.callback()
def _reprise(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Make "requeue" mean "continue": checkpoint and restore unmodified jobs."""


def main() -> None:
    try:
        app(prog_name="reprise")
    except RepriseError as error:
        from reprise_shim.voice import Voice

        Voice()(str(error))
        sys.exit(EXIT_REFUSED)
    except SystemExit as leaving:
        # A script must be able to tell a bad flag from a job that exits with 2.
        misused = leaving.code == _USAGE_ERROR and not isinstance(leaving.__context__, typer.Exit)
        sys.exit(EXIT_REFUSED if misused else leaving.code)
