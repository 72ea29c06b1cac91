"""`reprise drill`."""

from typing import Annotated

import typer

from reprise_cli import options, report


def drill(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- CMD...]")] = None,
    store: options.Store = None,
    max_bandwidth: options.MaxBandwidth = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Prove that a built-in job, or CMD, survives an eviction. Exits 1 unless it does.

    CMD is run to its end at least twice, so give it a short task.
    """
    from dataclasses import asdict

    from reprise_agent.settings import load_settings
    from reprise_proto.units import format_duration, format_size
    from reprise_shim import drill as exercise
    from reprise_shim.voice import Voice

    settings = load_settings(config, store=store, max_bandwidth=max_bandwidth, as_json=as_json)
    result = exercise.drill(settings, command or [], Voice())
    if settings.as_json:
        report.print_json(asdict(result))
    else:
        print(f"{result.verdict.upper()}: {result.why}")
        rows = []
        if result.checkpoint:
            rows.append(("Image", "", format_size(result.checkpoint["logical_bytes"])))
        for title, step in (("Checkpoint", result.checkpoint), ("Restore", result.restore)):
            if step:
                rows.append((title, "", format_duration(step["seconds"])))
                rows += [("", name, format_duration(s)) for name, s in step["phases"].items()]
        report.print_table(rows)
    if result.verdict != "passed":
        raise typer.Exit(1)
