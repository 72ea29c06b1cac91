"""`reprise agent`."""

import typer

from reprise_cli import certificates, drain, options
from reprise_cli.report import print_json, problem_json
from reprise_proto.text import shown

app = typer.Typer()


@app.callback(invoke_without_command=True)
def agent(context: typer.Context, config: options.Config = None) -> None:
    """Serve this node's jobs, as root, in the foreground."""
    context.obj = config
    if context.invoked_subcommand is None:
        from reprise_agent.daemon import serve

        serve(config)


@app.command()
def init(
    context: typer.Context,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Make the site's configuration, key, certificates and store. Overwrites nothing."""
    from reprise_agent.daemon import initialize

    site = initialize(config or context.obj, store)
    if as_json:
        paths = {"config": site.config, "key": site.key, "certificates": site.certificates}
        named = {name: str(path) for name, path in paths.items()}
        print_json(
            {**named, "store": site.store, "authority": site.authority and str(site.authority)}
        )
        return
    print(f"Configuration  {site.config}\nKey            {site.key}")
    print(f"Store          {site.store or 'in the home folder of each user'}")
    print(f"Certificates   {site.certificates}")
    print(f"Authority      {site.authority or 'on another node'}")
    print("Copy the configuration and the key to every node, and start `reprise agent` on each.")
    print("For schedulers, set api-listen, and `reprise agent certify` each node and each client.")


@app.command()
def rotate(
    context: typer.Context, config: options.Config = None, as_json: options.Json = None
) -> None:
    """Put a new root key first in the key file. The older ones stay there, and still work."""
    from reprise_agent.image.keys import RootKey
    from reprise_agent.monitoring.audit import audited
    from reprise_core.settings import load_settings

    settings = load_settings(config or context.obj, as_json=as_json)
    with audited(settings, "rotate", {"key": str(settings.key_file)}):
        key = RootKey.load(settings.key_file).rotate()
    if settings.as_json:
        print_json({"key": str(key.path), "id": key.id, "older_ids": key.older_ids})
        return
    print(f"The first line of {key.path} is now the key {key.id}.")
    print("Copy that file to every node, and then run `reprise agent rewrap` for each store.")


@app.command()
def rewrap(
    context: typer.Context,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Put a store's jobs under the newest root key. Exits 1 if any still needs an older one."""
    from reprise_agent.monitoring.audit import audited
    from reprise_agent.service.rotation import rewrap_store
    from reprise_core.settings import load_settings
    from reprise_proto.problems import to_problem

    settings = load_settings(config or context.obj, store=store, as_json=as_json)
    facts: dict[str, object] = {"store": settings.store_location}
    with audited(settings, "rewrap", facts):
        done = rewrap_store(settings)
        facts |= {"changed": done.changed, "problems": len(done.problems)}
    if settings.as_json:
        problems = [problem_json(to_problem(error)) for error in done.problems]
        counts = {"changed": done.changed, "current": done.current}
        print_json({"id": done.key.id, **counts, "problems": problems})
    else:
        print(
            f"Jobs in {shown(settings.store_location)} put under the key {done.key.id}: "
            f"{done.changed}; already there: {done.current}."
        )
        for error in done.problems:
            print(shown(error.what))
        if done.key.older_ids and not done.problems:
            print(f"Once no other store needs them, delete the later lines of {done.key.path}.")
    if done.problems:
        raise typer.Exit(1)


for verb in (certificates.certify, certificates.certificates, certificates.withdraw):
    app.command()(verb)
app.command()(drain.drain)
app.command()(drain.undrain)
