"""`reprise setup`."""

from typing import Annotated

import typer

from reprise_cli import options
from reprise_cli.options import Text, flag
from reprise_cli.report import print_json
from reprise_core.settings import load_settings
from reprise_shim.reporter import Reporter


def setup(
    mirror: Annotated[Text, flag("URL", "A Debian mirror, instead of apt's own.")] = None,
    export: Annotated[Text, flag("FILE", "Also pack CRIU for other nodes.")] = None,
    source: Annotated[
        Text, typer.Option("--from", metavar="FILE", help="Take CRIU from an export.")
    ] = None,
    prefix: Annotated[Text, flag("DIR", "Where to keep the private CRIU.")] = None,
    as_user: options.AsUser = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Get a CRIU that works on this node, and prove it by stopping and continuing a job."""
    from reprise_agent.criu.install.setup import set_up
    from reprise_agent.criu.install.version import format_version
    from reprise_agent.doctor.acceptance import accept
    from reprise_agent.doctor.trial import Account

    where = {"mirror": mirror, "export": export, "source": source, "prefix": prefix}
    settings = load_settings(config, **where, as_user=as_user, as_json=as_json)
    account = Account.ordinary(settings.as_user)
    outcome = set_up(settings, say := Reporter())
    proof = "it could not be tried here"
    if outcome.proven:
        proof = accept(settings, outcome.criu, account, say)
    version, home = format_version(outcome.criu.version), outcome.criu.home
    if settings.as_json:
        report = {
            "action": outcome.action,
            "version": version,
            "home": str(home),
            "command": outcome.criu.command,
            "proven": outcome.proven,
            "export": settings.export and str(settings.export),
        }
        print_json(report)
        return
    print(f"{outcome.action.capitalize()} CRIU {version} ({home}); {proof}.")
    if settings.export:
        print(f"Exported it to {settings.export}.")
