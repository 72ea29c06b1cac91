"""`reprise doctor`."""

from pathlib import Path
from typing import Annotated

import typer

_COLORS = {"ok": "green", "warn": "yellow", "fail": "red"}


def doctor(
    store: Annotated[
        str | None, typer.Option(metavar="PATH|URL", help="The store to check.")
    ] = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the private CRIU is.")
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The site's file.")] = None,
    as_json: Annotated[bool | None, typer.Option("--json", help="Report in JSON.")] = None,
) -> None:
    """Say whether this node can checkpoint jobs, and how to mend it. Exits 1 if a check fails."""
    import json
    from dataclasses import asdict

    from reprise_agent.doctor.checks import examine
    from reprise_agent.settings import load_settings

    settings = load_settings(config, store=store, prefix=prefix, as_json=as_json)
    findings = examine(settings)
    passed = all(finding.status != "fail" for finding in findings.values())
    if settings.as_json:
        checks = [{"name": name, **asdict(finding)} for name, finding in findings.items()]
        print(json.dumps({"ok": passed, "checks": checks}, indent=2))
    else:
        width = max(map(len, findings))
        for name, finding in findings.items():
            status = typer.style(f"{finding.status:4}", fg=_COLORS[finding.status])
            lines = f"{finding.found}\n{finding.cure}".splitlines()
            typer.echo(f"{status}  {name:{width}}  " + ("\n" + " " * (width + 8)).join(lines))
    if not passed:
        raise typer.Exit(1)
