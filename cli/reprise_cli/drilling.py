"""Choosing a drill, and showing what it found. JSON keys are released: add, never rename."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, BinaryIO

from reprise_cli import report
from reprise_core.settings import Settings
from reprise_drill import command as of_command
from reprise_drill import interruptions, junit, matrix, stored
from reprise_drill.kinds import Kind, few, kinds_of
from reprise_drill.slurm import Slurm
from reprise_drill.verdicts import Case, overall, tally
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration, format_size
from reprise_shim.reporter import Reporter

Rows = list[Sequence[str]]


@dataclass
class Findings:
    why: str
    cases: list[Case]
    facts: dict[str, Any]
    tables: list[Rows] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def run(
    settings: Settings, command: Sequence[str], store_flag: str | None, typed: Mapping[str, object]
) -> int:
    """Returns the exit status. `typed` has the flags that choose a drill."""
    chosen, began, say = _chosen(settings, typed), time.time(), Reporter()
    suite = {"-- CMD": "command", "--cluster": str(settings.cluster)}.get(chosen, "stored")
    with _junit_file(settings) as file:

        def record(cases: list[Case]) -> None:
            if file:
                file.write(junit.document(suite, cases, began))

        try:
            interruptions.catch()
            if chosen == "-- CMD":
                found = _of_command(settings, command, say)
            elif chosen == "--cluster":
                found = _of_cluster(settings, say)
            else:
                only = settings if chosen == "--stored" else settings.replace(stored=())
                found = _of_stored(stored.drill(only, store_flag, say))
        except RepriseError as error:
            record([Case("drill", "inconclusive", str(error))])
            raise
        except interruptions.Interrupted as stop:
            say(why := f"the drill was interrupted by {stop.signal.name}.")
            record([Case("drill", "inconclusive", why)])
            return 128 + stop.signal
        record(found.cases or [Case("drill", "inconclusive", found.why)])
    return _show(found, as_json=settings.as_json)


def _chosen(settings: Settings, typed: Mapping[str, object]) -> str:
    """What is typed comes before a variable or a file."""
    kept = {"--stored": settings.stored, "--all-stored": settings.all_stored}
    chosen = [name for name, value in typed.items() if value] or [
        name for name, value in (kept | {"--cluster": settings.cluster}).items() if value
    ]
    if len(chosen) > 1:
        raise RepriseError(
            f"{chosen[0]} and {chosen[1]} ask for different drills.",
            "Run them one after the other.",
            Cause.INVALID_ARGUMENT,
        )
    return chosen[0] if chosen else "-- CMD"


@contextlib.contextmanager
def _junit_file(settings: Settings) -> Iterator[BinaryIO | None]:
    """Emptied at once, so that no earlier report passes for this drill's."""
    try:
        with settings.junit.open("wb") if settings.junit else contextlib.nullcontext() as file:
            yield file
    except OSError as error:
        if not settings.junit or error.filename not in (None, str(settings.junit)):
            raise
        raise RepriseError(f"cannot write {settings.junit}: {error.strerror}.") from None


def _show(found: Findings, *, as_json: bool) -> int:
    verdict = overall(case.verdict for case in found.cases)
    if as_json:
        report.print_json({"verdict": verdict, "why": found.why} | found.facts)
    else:
        print(f"{verdict.upper()}: {report.indented(found.why).lstrip()}")
        for rows in found.tables:
            report.print_table(rows)
        for remark in found.remarks:
            print(report.indented(remark))
    return int(verdict != "passed")


def _of_command(settings: Settings, command: Sequence[str], say: Reporter) -> Findings:
    began = time.monotonic()
    result = of_command.drill(settings, command, say)
    rows: Rows = []
    if result.checkpoint:
        rows.append(("Image", "", format_size(result.checkpoint["logical_bytes"])))
    for title, step in (("Checkpoint", result.checkpoint), ("Restore", result.restore)):
        if step:
            rows.append((title, "", format_duration(step["seconds"])))
            rows += [("", name, format_duration(s)) for name, s in step["phases"].items()]
    name = shlex.join(command) or "the built-in job"
    case = Case(name, result.verdict, result.why, time.monotonic() - began)
    return Findings(result.why, [case], asdict(result), [rows])


def _of_stored(results: list[stored.StoredResult]) -> Findings:
    cases = []
    for each in results:
        why = "\n".join([each.why, *(f"Not tried: {step}" for step in each.untried)])
        cases.append(Case(each.name, each.verdict, why, each.seconds, each.output))
    why = f"Of the jobs, {tally([case.verdict for case in cases])}."
    remarks = [f'"{case.name}": {case.verdict}. {case.why}' for case in cases]
    facts = {"jobs": list(map(asdict, results))}
    return Findings(why if cases else "No job has a checkpoint.", cases, facts, [], remarks)


def _of_cluster(settings: Settings, say: Reporter) -> Findings:
    from reprise_drill.kubernetes import Kubernetes

    cluster = (Slurm if settings.cluster == "slurm" else Kubernetes)(settings, say)
    kinds = kinds_of(cluster.nodes(), cluster.named())
    cells = matrix.drill(cluster, kinds, settings.queue_wait, say)
    titles = {kind.name: f"{kind.name} ({', '.join(kind.traits)})" for kind in kinds}
    cases = [
        Case(f"{titles[c.origin]} to {titles[c.target]}", c.verdict, c.why, c.seconds)
        for c in cells
    ]
    legend: Rows = [(k.name, ", ".join(k.traits), few([n.name for n in k.nodes])) for k in kinds]
    grid: Rows = [("from \\ to", *titles)]
    grid += [(name, *(c.verdict for c in cells if c.origin == name)) for name in titles]
    return Findings(
        f"Of the moves between kinds of node, {tally([c.verdict for c in cells])}."
        if cells
        else f"The cluster has no nodes{' with a GPU' * settings.with_gpu}.",
        cases,
        {
            "cluster": settings.cluster,
            "with_gpu": settings.with_gpu,
            "kinds": list(map(_kind_json, kinds)),
            "cells": list(map(asdict, cells)),
        },
        [legend, [("",)], grid],
        [f"{c.origin} to {c.target}: {c.why}" for c in cells if c.verdict != "passed"],
    )


def _kind_json(kind: Kind) -> dict[str, object]:
    return {
        "name": kind.name,
        "traits": kind.traits,
        "nodes": [node.name for node in kind.nodes],
        "unusable": {node.name: node.trouble for node in kind.nodes if node.trouble},
    }
