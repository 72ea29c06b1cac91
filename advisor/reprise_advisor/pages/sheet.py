"""The candidates as a CSV file, with room for the answers to the three questions."""

import contextlib
import csv
from pathlib import Path
from typing import Any

from reprise_advisor import unpacking
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.text import shown

_COLUMNS = (
    *("rank", "application", "user", "account", "example", "job", "partitions", "allocations"),
    *("timeouts", "preemptions", "resubmitted", "exposed_node_hours", "exposed_gpu_hours"),
    *("program", "reason"),
)


def write_csv(path: Path, found: dict[str, Any]) -> None:
    if path.is_file() and not _is_unanswered(path, found["questions"]):
        raise RepriseError(
            f"{path} exists, and may hold the owners' answers.",
            "Remove it, or name another file with --csv.",
            Cause.ALREADY_EXISTS,
        )
    # Excel reads UTF-8 only after a byte order mark.
    with unpacking.writing(path, "utf-8-sig") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*_COLUMNS, *found["questions"]])
        for row in found["candidates"] or []:
            writer.writerow(
                [*(_cell(row[key]) for key in _COLUMNS), *("" for _ in found["questions"])]
            )


def _is_unanswered(path: Path, questions: list[str]) -> bool:
    with (
        contextlib.suppress(OSError, csv.Error),
        path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        return all(
            not any(row[len(_COLUMNS) :]) and len(row) > len(_COLUMNS)
            for row in csv.reader(file)
            if row != [*_COLUMNS, *questions]
        )
    return False


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking text for a formula, a number or a date."""
    if isinstance(value, list):
        value = " ".join(value)
    if isinstance(value, str):
        return "'" * bool(value and not value[0].isalpha()) + shown(value)
    return round(value, 3) if isinstance(value, float) else value
