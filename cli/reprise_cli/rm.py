"""`reprise rm`."""

from typing import Annotated

import typer

from reprise_cli import options
from reprise_core.settings import load_settings
from reprise_proto.errors import EXIT_REFUSED, Cause, RepriseError


def rm(
    names: options.Names = None,
    state: options.States = None,
    finished: options.Finished = False,
    older_than: options.OlderThan = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Only say what would go.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_user: options.Owner = None,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Remove jobs that are not running, with their checkpoints and what `undone` lists.

    It asks before it removes one that could continue. Without a terminal, such a job goes only if
    it is named exactly, or with --yes.
    """
    from reprise_cli.removal import Removal
    from reprise_cli.selection import Selection, uid_of
    from reprise_shim.job_requests import ask

    settings = load_settings(config, store=store, as_json=as_json)
    selection = Selection.of(names, state, finished, older_than)
    if selection.is_everything:
        cure = (
            "Name jobs, or give --state, --finished or --older-than. The pattern '*' is every job."
        )
        raise RepriseError("nothing says what to remove.", cure, Cause.INVALID_ARGUMENT)
    removal = Removal(settings, selection, uid_of(as_user), dry_run=dry_run, is_sure=yes)
    if not ask(settings, removal.carry_out):
        raise typer.Exit(EXIT_REFUSED)
