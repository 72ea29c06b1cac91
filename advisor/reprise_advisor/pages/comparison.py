"""The report of `reprise compare`."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from reprise_advisor.pages.document import (
    Block,
    Cell,
    Document,
    Items,
    Section,
    Span,
    Table,
    Text,
    Tile,
)
from reprise_advisor.pages.figures import (
    UNKNOWN,
    amount,
    counted,
    duration,
    percent,
    period,
    rows_read,
)
from reprise_advisor.trial.verdicts import FAIL, PASS, TOO_LITTLE

Result = dict[str, Any]
_Words = Callable[[float | None], str]

_TONES = {PASS: "good", FAIL: "bad", TOO_LITTLE: "unsure", None: ""}
_CRITERIA: dict[str, tuple[str, _Words]] = {
    "exposed_node_hours": ("Exposed node-hours per 30 days", amount),
    "exposed_gpu_hours": ("Exposed GPU-hours per 30 days", amount),
    "completion_time": ("Time to completion", duration),
    "completed_share": ("Share of work completed", percent),
    "wait": ("Median wait in the queue", duration),
    "backfilled_share": ("Share of jobs backfilled", percent),
    "long_qos_jobs": ("Long-QOS jobs per 30 days", amount),
    "exception_requests": ("Exception requests per 30 days", amount),
    "exception_grants": ("Exception grants per 30 days", amount),
}


def document(result: Result) -> Document:
    warnings = result["warnings"]
    sections = [
        Section("Read with care", [Items(warnings, "unsure")] if warnings else []),
        Section("Criteria", list(_criteria(result))),
        Section("Candidates", list(_candidates(result))),
        Section("Queues", list(_queues(result))),
        Section(
            "What was read",
            [
                Text(f"{name.upper()}: {rows_read(result[name]['rows'])}")
                for name in ("before", "after")
            ],
        ),
    ]
    before, after = (period(result[name]["window"]) for name in ("before", "after"))
    lead = "Without a plan (--plan) there are no thresholds, and so no verdicts."
    if result["verdict"]:
        lead = "A verdict needs the whole 95% interval on one side of the agreed threshold."
    return Document(
        "What the trial gave back",
        f"Before: {before}. After: {after}.",
        list(_tiles(result)),
        lead,
        [section for section in sections if section.blocks],
        result["notes"],
    )


def _tiles(result: Result) -> Iterator[Tile]:
    if verdict := result["verdict"]:
        counts = collections.Counter(each["verdict"] for each in result["criteria"].values())
        label = f"{counts[PASS]} passed, {counts[FAIL]} failed, {counts[TOO_LITTLE]} undecided"
        yield Tile(verdict.capitalize(), label, _TONES[verdict])
    for key, label in (
        ("exposed_node_hours", "exposed node-hours"),
        ("completion_time", "time to completion"),
        ("wait", "wait in the queue"),
    ):
        yield Tile(_change(result["criteria"][key]["change"]), label)


def _change(value: float | None, is_share: bool = False) -> str:
    return UNKNOWN if value is None else f"{value * 100:+z,.0f}{' pts' if is_share else '%'}"


def _with_interval(row: Result, is_share: bool = False) -> str:
    low, high = (_change(end, is_share) for end in row["interval"])
    change = _change(row["change"], is_share)
    if high == UNKNOWN:
        return change if low in (UNKNOWN, "-100%") else f"{change} ({low} or more)"
    return f"{change} ({low.removesuffix(' pts')} to {high})"


def _span(row: Result, is_share: bool) -> Span | None:
    def place(change: float) -> float:
        return min(1, max(0, 0.5 + change * (1 if is_share else 0.5)))

    low, high = row["interval"]
    if low is None:
        return None
    value, threshold = (
        None if row[key] is None else place(row[key]) for key in ("change", "threshold")
    )
    return Span(place(low), 1 if high is None else place(high), value, threshold, place(0))


def _verdict(row: Result) -> Cell:
    return Cell(row["verdict"] or UNKNOWN, tone=_TONES[row["verdict"]])


def _criteria(result: Result) -> Iterator[Block]:
    rows: list[list[Cell | str]] = []
    doubts = []
    for key, (name, words) in _CRITERIA.items():
        row, is_share = result["criteria"][key], key.endswith("_share")
        agreed = row["threshold"] is not None
        bound = f"at {'least' if is_share else 'most'} {_change(row['threshold'], is_share)}"
        change = Cell(_with_interval(row, is_share), span=_span(row, is_share))
        rows.append(
            [
                name,
                words(row["before"]),
                words(row["after"]),
                change,
                bound if agreed else UNKNOWN,
                _verdict(row),
            ]
        )
        if row["why"] and (agreed or not result["verdict"]):
            doubts.append(f"{name}: {row['why']}.")
    yield Table(
        ["Measure", ">Before", ">After", "Change (95% interval)", "Agreed", "Verdict"], rows
    )
    for each in result["candidates"]:
        if each["completion_time"]["verdict"] == FAIL:
            doubts.append(f"Time to completion: {each['application']} fails on its own.")
    if doubts:
        yield Items(doubts)
    everybody = result["cluster"]["exposed_node_hours"]
    yield Text(
        "The dark mark in a drawing is the threshold. The first four measures are of the "
        "candidates, the next two of their partitions, and the rest of the whole centre. "
        "Time to completion is a geometric mean of the candidates' medians. "
        "Candidates are chosen for a bad past, so some fall is expected by chance alone. Over the "
        f"whole cluster, exposed node-hours per 30 days went from {amount(everybody['before'])} "
        f"to {amount(everybody['after'])}.",
        aside=True,
    )


def _pair(row: Result, words: _Words) -> str:
    return f"{words(row['before'])} to {words(row['after'])}"


def _candidates(result: Result) -> Iterator[Block]:
    rows: list[list[Cell | str]] = []
    for each in result["candidates"]:
        completion, saved = each["completion_time"], each["checkpoints"] or {}
        chains = each["chains"]
        still_open = f" ({chains['after']['open']:,} open)" * bool(chains["after"]["open"])
        rows.append(
            [
                f"{each['application']} ({each['user'] or 'all users'})",
                amount(each["requeues"]),
                _pair(each["exposed_node_hours"], amount),
                f"{chains['before']['all']:,} to {chains['after']['all']:,}{still_open}",
                *(_pair(completion, duration), _with_interval(completion), _verdict(completion)),
                *(duration(saved.get("mean_seconds")), duration(saved.get("every_seconds"))),
            ]
        )
    if not rows:
        yield Text("There are none: no job in BEFORE is known to have been interrupted.")
        return
    yield Table(
        [
            *("Candidate", ">Requeues", ">Node-hours", ">Chains", ">Completion", ">Change"),
            *("Verdict", ">Checkpoint", ">Every"),
        ],
        rows,
    )
    yield Text(
        "Pairs are before and after, and node-hours are those exposed. The change and the verdict "
        "are of completion. A chain is one piece of work, from its first submission to "
        f"its completion; an open one counts as taking at least its age. {result['rule']}",
        aside=True,
    )


def _queues(result: Result) -> Iterator[Block]:
    if partitions := result["partitions"]:
        yield Table(
            [
                "Partition",
                ">Median wait",
                ">Change",
                "Verdict",
                ">9 in 10 within",
                ">Backfilled",
                "Verdict",
            ],
            [
                [
                    *(each["name"], _pair(each["wait"], duration), _with_interval(each["wait"])),
                    *(_verdict(each["wait"]), _pair(each["wait_90"], duration)),
                    *(_pair(each["backfilled_share"], percent), _verdict(each["backfilled_share"])),
                ]
                for each in partitions
            ],
        )
        yield Text(
            f"All jobs on the {counted(len(partitions), 'partition')} that the candidates used, "
            "from becoming eligible to starting. In a change, waits under 5m count as 5m.",
            aside=True,
        )
