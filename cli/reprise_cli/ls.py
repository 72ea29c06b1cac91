"""`reprise ls`."""

from functools import partial
from typing import Annotated

import typer

from reprise_cli import options
from reprise_cli.options import Text, flag
from reprise_core.settings import load_settings
from reprise_proto.errors import RepriseError


def ls(
    names: options.Names = None,
    state: options.States = None,
    finished: options.Finished = False,
    older_than: options.OlderThan = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Also jobs that finished over a day ago.")
    ] = False,
    store: options.Store = None,
    stranded_by: Annotated[
        Text,
        flag(
            "DRIVER", "Only jobs that this NVIDIA driver could not continue. For root, everyone's."
        ),
    ] = None,
    all_users: Annotated[
        bool | None, typer.Option("--all-users", help="For root: everyone's jobs.")
    ] = None,
    watch: Annotated[
        bool | None, typer.Option("--watch/--no-watch", help="Keep the list up to date.")
    ] = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """List your jobs in the store."""
    from reprise_cli import listing, report
    from reprise_cli.selection import Selection
    from reprise_shim.job_requests import ask
    from reprise_shim.progress import waiting

    flags = {"stranded_by": stranded_by, "all_users": all_users, "watch": watch}
    settings = load_settings(config, store=store, as_json=as_json, **flags)
    if settings.stranded_by and listing.is_absent(settings.store_location):
        # An empty list would pass for an all-clear.
        raise RepriseError(
            f"there is no store at {settings.store_location}.", "Name it with --store."
        )
    selection = Selection.of(names, state, finished, older_than)
    hides = selection.is_everything and not (everything or settings.as_json or settings.stranded_by)
    fetch = partial(listing.Listing.fetch, settings, selection, hides)
    if settings.watch:
        from reprise_cli import watching

        ask(settings, lambda agent: watching.watch(partial(fetch, agent), settings.as_json))
        return
    with waiting("reading the store"):
        found = ask(settings, fetch)
    if settings.as_json:
        report.print_json(found.as_json())
    else:
        print(*found.lines(), sep="\n")
