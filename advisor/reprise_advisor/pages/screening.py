"""The report of `reprise screen`."""

from collections.abc import Iterator
from typing import Any

from reprise_advisor.pages.document import (
    Block,
    Cell,
    Columns,
    Document,
    Items,
    Section,
    Table,
    Text,
    Tile,
)
from reprise_advisor.pages.figures import (
    amount,
    counted,
    day_and_month,
    duration,
    percent,
    period,
    rows_read,
)

_ROWS = 10
_FEW_ROWS = 6
_LONGEST_CHAIN = 8

Findings = dict[str, Any]


def document(found: Findings) -> Document:
    sections = [
        Section("What was exposed", list(_exposure(found))),
        Section("The best candidates", list(_candidates(found))),
        Section("Who repeats them", list(_groups(found))),
        Section("Resubmissions", list(_resubmissions(found["resubmissions"]))),
        Section("Exceptions: long QOS", list(_long_qos(found["long_qos"]))),
        Section("Floods of short jobs", list(_floods(found["floods"]))),
        Section("What was read", [Text(rows_read(found["rows"]))]),
    ]
    window = f", {period(found['window'])}" if found["window"] else ""
    return Document(
        "What time limits cost",
        counted(found["allocations"], "allocation") + window,
        list(_tiles(found)),
        "These hours are exposed, not lost: they belong to runs that timed out or were preempted, "
        "and accounting cannot tell whether a job saved its own state.",
        [section for section in sections if section.blocks],
        found["notes"],
    )


def _of(part: float | None, whole: float | None) -> str:
    return f" ({percent(part / whole)})" if part and whole else ""


def _tiles(found: Findings) -> Iterator[Tile]:
    yield Tile(
        amount(found["timeouts"]), "timed out" + _of(found["timeouts"], found["allocations"])
    )
    yield Tile(
        amount(found["preemptions"]), "preempted" + _of(found["preemptions"], found["allocations"])
    )
    for unit, name in (("node_hours", "node-hours"), ("gpu_hours", "GPU-hours")):
        hours = found[f"exposed_{unit}"]
        yield Tile(amount(hours), f"{name} exposed" + _of(hours, found[unit]), "accent")


def _exposure(found: Findings) -> Iterator[Block]:
    if found["timeouts"] is None:
        return
    periods = found["periods"]
    if len(periods) > 1:
        days = periods[0]["days"]
        each = {1: "day", 7: "week"}.get(days, f"{days} days")
        charts = {
            "exposed_node_hours": "Exposed node-hours",
            "exposed_gpu_hours": "Exposed GPU-hours",
        }
        charts = {key: title for key, title in charts.items() if found[key]} or {
            "timeouts": "Timeouts"
        }
        for key, title in charts.items():
            values = [row[key] for row in periods]
            labels = [day_and_month(row["start"]) for row in periods]
            partial = f" (the last has {counted(periods[-1]['days'], 'day')})" * (
                periods[-1]["days"] < days
            )
            yield Columns(
                f"{title} by {each}{partial}",
                labels,
                values,
                list(map(amount, values)),
                len(charts) > 1,
            )
    if (single := found["exposed_one_node_node_hours"]) is not None and found["exposed_node_hours"]:
        share = percent(single / found["exposed_node_hours"])
        yield Text(f"One-node jobs, the simplest to save, exposed {share} of the node-hours.")
    ends = (
        ("Timed out", "timeouts", "timeout_"),
        ("Preempted", "preemptions", "preempted_"),
        ("Requeued, not counted as exposed", "requeues", "requeued_"),
        ("All", "allocations", ""),
    )
    yield Table(
        ["Ended as", ">Allocations", ">Node-hours", ">GPU-hours"],
        [
            [
                name,
                *(
                    amount(found[key])
                    for key in (count, f"{prefix}node_hours", f"{prefix}gpu_hours")
                ),
            ]
            for name, count, prefix in ends
        ],
    )


def _bars(rows: list[Any], key: str) -> list[Cell]:
    most = max((row[key] or 0 for row in rows), default=0)
    return [Cell(amount(row[key]), (row[key] or 0) / most if most else None) for row in rows]


def _candidates(found: Findings) -> Iterator[Block]:
    if found["candidates"] == []:
        yield Text("No job timed out or was preempted.")
    if rows := (found["candidates"] or [])[:_ROWS]:
        hours = zip(
            _bars(rows, "exposed_node_hours"), _bars(rows, "exposed_gpu_hours"), strict=True
        )
        yield Table(
            [">#", "Application", "User", ">Node-hours", ">GPU-hours", "Why"],
            [
                [str(row["rank"]), row["application"], row["user"], *cells, row["reason"]]
                for row, cells in zip(rows, hours, strict=True)
            ],
            ends_in_prose=True,
        )
        yield Text("Ask the owner of each:")
        yield Items(found["questions"])
        yield Text(found["ranking"], aside=True)


def _groups(found: Findings) -> Iterator[Block]:
    if not found["timeouts"] and not found["preemptions"]:
        return
    yield Text("Runs that timed out or were preempted, and the hours that they exposed.")
    for kind in ("application", "user", "partition", "account"):
        if rows := (found[f"{kind}s"] or [])[:_FEW_ROWS]:
            yield Table(
                [kind.title(), ">Runs", ">Node-hours", ">GPU-hours"],
                [
                    [
                        row["name"],
                        f"{row['timeouts'] + row['preemptions']:,} of {row['allocations']:,}",
                        hours,
                        amount(row["exposed_gpu_hours"]),
                    ]
                    for row, hours in zip(rows, _bars(rows, "exposed_node_hours"), strict=True)
                ],
                half=True,
            )


def _resubmissions(found: Findings | None) -> Iterator[Block]:
    if not found or not found["interrupted"]:
        return
    recent = f" For {found['too_recent']:,} more it is too early to tell." * bool(
        found["too_recent"]
    )
    yield Text(
        f"Of {counted(found['interrupted'], 'interrupted run')}, {found['resubmitted']:,} "
        f"({percent(found['share'])}) had another try: {found['requeued']:,} by a requeue, "
        f"{found['same_name']:,} under the same name and {found['similar_name']:,} under a similar "
        f"one.{recent} That makes {counted(found['chains'], 'chain')}, of which "
        f"{found['completed_chains']:,} completed."
    )
    if found["chains"]:
        lengths = range(2, _LONGEST_CHAIN + 1)
        counts = [
            sum(
                row["chains"]
                for row in found["lengths"]
                if min(row["runs"], _LONGEST_CHAIN) == length
            )
            for length in lengths
        ]
        labels = [*map(str, lengths[:-1]), f"{_LONGEST_CHAIN}+"]
        yield Columns(
            "Chains by their number of runs", labels, counts, list(map(amount, counts)), True
        )
        yield Table(
            ["Longest chains", "User", ">Runs", ">Took", "Ended as"],
            [
                [
                    *(row["application"], row["user"], amount(row["runs"])),
                    *(duration(row["span_seconds"]), row["last_state"].lower()),
                ]
                for row in found["longest"][:_FEW_ROWS]
            ],
            half=True,
        )
    yield Text(found["rule"], aside=True)


def _long_qos(found: Findings | None) -> Iterator[Block]:
    if not found:
        return
    if not found["allocations"]:
        yield Text("No job ran in a long QOS.")
    else:
        names = ", ".join(row["qos"] for row in found["qos"])
        yield Text(f"{counted(found['allocations'], 'allocation')} ran in a long QOS: {names}.")
        rows = found["users"][:_FEW_ROWS]
        yield Table(
            ["User", "Account", "QOS", ">Runs", ">Timeouts", ">Longest limit", ">Node-hours"],
            [
                [
                    *(row["user"], row["account"], row["qos"], amount(row["allocations"])),
                    *(amount(row["timeouts"]), duration(row["longest_limit_seconds"]), hours),
                ]
                for row, hours in zip(rows, _bars(rows, "node_hours"), strict=True)
            ],
        )
    yield Text(found["rule"], aside=True)


def _floods(found: Findings | None) -> Iterator[Block]:
    if not found:
        return
    if rows := found["groups"][:_FEW_ROWS]:
        saved = [
            f"{amount(found[f'saved_{unit}_hours'])} {name}-hours"
            for unit, name in (("node", "node"), ("gpu", "GPU"))
            if found[f"saved_{unit}_hours"]
        ]
        saving = f", and save about {' and '.join(saved)}" * bool(saved)
        yield Text(
            f"Packing would turn {found['jobs']:,} jobs into {found['packed_jobs']:,}{saving}."
        )
        yield Table(
            [
                "Application",
                "User",
                ">Jobs",
                ">Mean run",
                ">Mean wait",
                ">Overhead",
                ">Packed",
                ">Node-hours saved",
            ],
            [
                [
                    *(row["application"], row["user"], amount(row["jobs"])),
                    *(duration(row["mean_seconds"]), duration(row["mean_wait_seconds"])),
                    *(percent(row["overhead_share"]), amount(row["packed_jobs"]), hours),
                ]
                for row, hours in zip(rows, _bars(rows, "saved_node_hours"), strict=True)
            ],
        )
    else:
        yield Text("There were none.")
    yield Text(found["rule"], aside=True)
