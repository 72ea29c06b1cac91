"""The `reprise` command."""

import sys

import typer

from reprise_cli import doctor, setup
from reprise_proto.errors import EXIT_REFUSED, RepriseError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(setup.setup)
app.command()(doctor.doctor)


def main() -> None:
    try:
        app(prog_name="reprise")
    except RepriseError as error:
        print("reprise: " + str(error).replace("\n", "\n  "), file=sys.stderr)
        sys.exit(EXIT_REFUSED)
