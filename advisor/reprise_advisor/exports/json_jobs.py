"""The jobs of `sacct --json`, as the cells that its text would have. They are streamed."""

import re
from collections.abc import Iterator
from typing import Any, TextIO

import ijson
import polars as pl

from reprise_advisor.exports.fields import COMMAND
from reprise_advisor.exports.ledger import Ledger
from reprise_proto.errors import Cause, RepriseError

_BATCH = 20_000
_UNSET = 0xFFFFFFFE
_START = re.compile(r'\A(?:sacct: .*\n|\s)*(?=\{\s*["}]|\[\s*[{\]])')
_COLUMNS = (
    *("JobID", "State", "JobName", "User", "Account", "Partition", "QOS", "Cluster", "Submit"),
    *("Eligible", "Start", "End", "ElapsedRaw", "TimelimitRaw", "NNodes", "AllocTRES", "Flags"),
)
_SCHEMA: dict[str, Any] = {"line": pl.UInt32} | dict.fromkeys(_COLUMNS, pl.String)
_STATE_FLAGS = ("REQUEUED", "RESIZING", "REVOKED")


def is_json(start: str) -> bool:
    return bool(_START.match(start))


def cells(name: str, start: str, rest: TextIO, ledger: Ledger) -> Iterator[pl.DataFrame]:
    """`line` counts jobs. Also takes what `jq .jobs` and `jq '.jobs[]'` make of it."""
    start = _START.sub("", start)
    whole = re.search(r'"(jobs|meta|errors)"\s*:', start)
    place = "item" if start.startswith("[") else "jobs.item" if whole else ""
    rows: list[tuple[object, ...]] = []
    try:
        for number, job in enumerate(
            ijson.items(_Bytes(start, rest), place, multiple_values=True), 1
        ):
            try:
                rows += [(number, *map(_text, row)) for row in _rows(job)]
            except (AttributeError, KeyError, TypeError, ValueError):
                unlike = pl.DataFrame([(number, "")], ["line", "text"], orient="row")
                ledger.unreadable("not a job as sacct writes one; the number counts jobs", unlike)
            if len(rows) >= _BATCH:
                yield pl.DataFrame(rows, _SCHEMA, orient="row")
                rows = []
    except ijson.JSONError as error:
        raise RepriseError(
            f"{name} is not whole JSON: {str(error).splitlines()[0].rstrip('.')}.",
            f"Export it again. Text is smaller and quicker to read: {COMMAND}",
            Cause.INVALID_ARGUMENT,
        ) from None
    if rows:
        yield pl.DataFrame(rows, _SCHEMA, orient="row")


def _rows(job: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    times, job_id = job["time"], _job_id(job)
    moments = (_number(times.get(key)) or "" for key in ("submission", "eligible", "start", "end"))
    allocated = (job.get("tres") or {}).get("allocated") or []
    flags = job.get("flags") or []
    yield (
        *(job_id, _state(job["state"]), job.get("name"), job.get("user"), job.get("account")),
        *(job.get("partition"), job.get("qos"), job.get("cluster"), *moments),
        *(_number(times.get("elapsed")), _number(times.get("limit")), job.get("allocation_nodes")),
        ",".join(
            f"{tres['type']}{'/' + tres['name'] if tres.get('name') else ''}={tres['count']}"
            for tres in allocated
        ),
        "SchedBackfill" if "STARTED_ON_BACKFILL" in flags else "",
    )
    for step in job.get("steps") or []:
        name = (step.get("step") or {}).get("name")
        yield (f"{job_id}.0", "COMPLETED", name, *[""] * (len(_COLUMNS) - 3))


def _job_id(job: dict[str, Any]) -> str:
    for group, key, mark in (("array", "task_id", "_"), ("het", "job_offset", "+")):
        part = job.get(group) or {}
        if part.get("job_id") and (index := _number(part.get(key))) is not None:
            return f"{int(part['job_id'])}{mark}{index}"
    return str(int(job["job_id"]))


def _state(state: Any) -> object:
    """Text up to Slurm 23.02, and from 23.11 a list of the state and its flags."""
    current = state["current"] if isinstance(state, dict) else state
    if not isinstance(current, list):
        return current
    return next((flag for flag in _STATE_FLAGS if flag in current), current[0] if current else "")


def _number(value: Any) -> int | None:
    """Plain up to Slurm 22.05, and from 23.02 `{set, infinite, number}`."""
    if isinstance(value, dict):
        value = value["number"] if value.get("set", True) and not value.get("infinite") else None
    return None if value is None or not 0 <= int(value) < _UNSET else int(value)


def _text(value: object) -> str:
    return "" if value is None else str(value)


class _Bytes:
    """Text as UTF-8 again, which the file itself need not have been."""

    def __init__(self, start: str, rest: TextIO) -> None:
        self._start, self._rest = start, rest

    def read(self, size: int) -> bytes:
        text, self._start = self._start[:size], self._start[size:]
        return (text or self._rest.read(size)).encode()
