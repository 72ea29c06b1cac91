"""`reprise verify`."""

import typer

from reprise_cli import options, report
from reprise_core.settings import load_settings
from reprise_proto.text import shown
from reprise_proto.units import format_size


def verify(
    name: options.Name,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """Read and authenticate every byte of a job's checkpoints. Exits 1 if any is damaged."""
    from reprise_shim import job_requests

    settings = load_settings(config, name=name, store=store, as_json=as_json)
    job = job_requests.job_name(settings, store)
    found = job_requests.verify(settings, job)
    whole = not found.problems and not any(c.HasField("problem") for c in found.checkpoints)
    if settings.as_json:
        checkpoints = [
            {
                "sequence": verdict.sequence,
                "ok": not verdict.HasField("problem"),
                "bytes": verdict.bytes,
                "problem": report.problem_json(verdict.problem) if verdict.problem.what else None,
            }
            for verdict in found.checkpoints
        ]
        problems = list(map(report.problem_json, found.problems))
        report.print_json(
            {"name": job.name, "ok": whole, "checkpoints": checkpoints, "problems": problems}
        )
    else:
        for problem in found.problems:
            print(shown(problem.what))
        for verdict in found.checkpoints:
            said = shown(verdict.problem.what) or f"whole ({format_size(verdict.bytes)})."
            print(f"Checkpoint {verdict.sequence}: {said}")
        if not found.checkpoints:
            print(f'"{job.name}" has no checkpoints.')
    if not whole:
        raise typer.Exit(1)
