"""`reprise agent`."""

import typer

from reprise_cli import options
from reprise_cli.report import print_json

app = typer.Typer()


@app.callback(invoke_without_command=True)
def agent(context: typer.Context, config: options.Config = None) -> None:
    """Serve this node's jobs, as root, in the foreground."""
    context.obj = config
    if context.invoked_subcommand is None:
        from reprise_agent.service.site import serve

        serve(config)


@app.command()
def init(
    context: typer.Context,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Write the site's configuration and key, and make its store. Overwrites nothing."""
    from reprise_agent.service.site import initialize

    site = initialize(config or context.obj, store)
    if as_json:
        print_json({"config": str(site.config), "key": str(site.key), "store": site.store})
        return
    print(f"Configuration  {site.config}\nKey            {site.key}")
    print(f"Store          {site.store or 'in the home folder of each user'}")
    print("Copy both files to every node, and start `reprise agent` on each.")
