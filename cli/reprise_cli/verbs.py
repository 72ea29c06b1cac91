"""The verbs of the `reprise` command.

A verb's module is loaded only once it is chosen, so that `--help` and completion answer at once.
"""

import importlib
import itertools
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from reprise_cli.mistakes import flag_for_a_value
from reprise_proto.errors import EXIT_REFUSED

VERBS = {
    "run": "Start a command, or continue it if it has a checkpoint.",
    "sbatch": "Submit an unmodified batch script.",
    "wrap": "Run a tool so that its sbatch is `reprise sbatch`.",
    "inject": "Add the shim to a Kubernetes manifest.",
    "checkpoint": "Checkpoint a running job now.",
    "ls": "List the jobs in a store.",
    "show": "Show a job and its checkpoints.",
    "history": "Tell what happened to a job, slice by slice.",
    "verify": "Check every byte of a job's checkpoints.",
    "undone": "List or remove what restores took out of a job's files.",
    "rm": "Remove jobs, with their checkpoints.",
    "drill": "Prove that a job survives an eviction.",
    "calibrate": "Work out the grace period that a job needs.",
    "screen": "Show what time limits cost, from Slurm's accounting.",
    "compare": "Judge a trial against the thresholds agreed before it.",
    "setup": "Get a CRIU that works on this node.",
    "doctor": "Check this node, or a running job.",
    "agent": "Serve this node's jobs, or prepare a site.",
}
"""Each has a module with a function of its name, or with an `app` if it has verbs of its own."""

# The first word that is not an option begins the job's command, whose options are its own.
_TAKES_A_COMMAND = {"allow_interspersed_args": False}
_USAGE_ERROR = 2


class _Verbs(TyperGroup):
    """Lists placeholders, and puts the real verb in place of the one that is named."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in VERBS:
            self.commands.update(typer.main.get_group(load(args[0])).commands)
        return super().resolve_command(ctx, args)


class _Verb(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would take the flag after an option for its value."""
        pairs = [pair for pair in itertools.pairwise(args) if pair[1].startswith("--")]
        rest = super().parse_args(ctx, args)
        for option in () if ctx.resilient_parsing else self.params:
            taken = ctx.params.get(option.name or "")
            values = map(str, taken if isinstance(taken, list | tuple) else [taken])
            for pair in set(itertools.product(option.opts, values)).intersection(pairs):
                raise flag_for_a_value(*pair)
        return rest

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """As the manual spells them. Typer would add their Python types."""
        return ["[OPTIONS]", *(spelling for spelling, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [row for row in self._arguments() if row[1]]
        options = [p for p in self.get_params(ctx) if p.param_type_name == "option"]
        described = [row for option in options if (row := option.get_help_record(ctx))]
        for title, rows in (("Arguments", arguments), ("Options", described)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> Iterator[tuple[str, str | None]]:
        for argument in self.params:
            if isinstance(argument, TyperArgument):
                name = f"{argument.name}{'...' * (argument.nargs != 1)}".upper()
                yield (
                    argument.metavar or (name if argument.required else f"[{name}]"),
                    argument.help,
                )


def load(name: str) -> typer.Typer:
    module = importlib.import_module(f"reprise_cli.{name}")
    loaded = typer.Typer(rich_markup_mode=None)
    if hasattr(module, "app"):
        for command in module.app.registered_commands:
            command.cls = _Verb
        loaded.add_typer(module.app, name=name)
    else:
        usual = _TAKES_A_COMMAND if name in ("run", "wrap", "drill") else None
        context = getattr(module, "CONTEXT", usual)
        loaded.command(cls=_Verb, context_settings=context)(getattr(module, name))
    return loaded


app = typer.Typer(
    cls=_Verbs,
    context_settings={"help_option_names": ["--help", "-h"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name, _summary in VERBS.items():
    app.command(_name, short_help=_summary)(lambda: None)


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


def dispatch() -> None:
    try:
        app(prog_name="reprise")
    except SystemExit as leaving:
        # A script must be able to tell a bad flag from a job that exits with 2.
        misused = leaving.code == _USAGE_ERROR and not isinstance(leaving.__context__, typer.Exit)
        sys.exit(EXIT_REFUSED if misused else leaving.code)
