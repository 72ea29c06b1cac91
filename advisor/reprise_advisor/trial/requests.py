"""The centre's own list of requests for more time: a table with a date and a decision."""

import csv
import io
import re
from pathlib import Path
from typing import TextIO

import polars as pl

from reprise_advisor import unpacking
from reprise_advisor.cells.moments import AmbiguousDate, Calendar
from reprise_proto.errors import Cause, RepriseError

_DATES = "date requested requestdate daterequested requestedon requestedat submitted created opened"
_DECISIONS = "granted approved decision outcome status result"
_GRANTED = "yes y true t 1 1.0 x granted approved accepted grant approve"
_NOT_GRANTED = (
    "no n false f 0 0.0 denied refused rejected declined deny reject withdrawn pending open"
)
_MEANINGS = dict.fromkeys(_GRANTED.split(), True) | dict.fromkeys(
    [*_NOT_GRANTED.split(), ""], False
)
_CURE = "It needs a header with `date` and, for grants, `granted`, then a row for each request."
_SCHEMA = {"moment": pl.Int64, "granted": pl.Boolean}


def read_requests(path: Path, order: str | None) -> pl.DataFrame:
    """`moment` and `granted`, which is null without its column. A row it cannot read stops it."""
    tables: list[pl.DataFrame] = []
    unpacking.read_each(path, lambda name, file: tables.append(_read(name, file, order)))
    return pl.concat([pl.DataFrame(schema=_SCHEMA), *tables])


def _read(name: str, file: TextIO, order: str | None) -> pl.DataFrame:
    rows = _rows(name, file.read())
    calendar = Calendar(name, order)
    dates = pl.Series([date for _, date, _ in rows], dtype=pl.String)
    moments, ambiguous = calendar.read(dates)
    granted = []
    for (line, date, decision), moment, unsure in zip(rows, moments, ambiguous, strict=True):
        if unsure and not calendar.order:
            raise AmbiguousDate(f"{name}, line {line}", date)
        if moment is None:
            raise _refusal(
                f'{name}, line {line}: "{date}" is not a date.', "Write it as 2025-01-31."
            )
        if decision is not None and decision.lower() not in _MEANINGS:
            raise _refusal(
                f'{name}, line {line}: "{decision}" does not say whether it was granted.',
                "Write yes, no or pending.",
            )
        granted.append(None if decision is None else _MEANINGS[decision.lower()])
    return pl.DataFrame({"moment": moments, "granted": granted}, _SCHEMA)


def _rows(name: str, text: str) -> list[tuple[int, str, str | None]]:
    """The line, the date and the decision. Titles, blank rows and repeated headers are not rows."""
    best: tuple[int, list[tuple[int, list[str]]]] = 0, []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            table = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise _refusal(f"{name}, line {reader.line_num}: {error}.", _CURE) from None
        start = next(
            (i for i, (_, row) in enumerate(table) if _column(row, _DATES) is not None), None
        )
        if start is not None and len(table[start][1]) > best[0]:
            best = len(table[start][1]), table[start:]
    width, table = best
    if not table:
        raise _refusal(f"{name} has no column of dates.", _CURE)
    header = table[0][1]
    date, decision = _column(header, _DATES), _column(header, _DECISIONS)
    rows = []
    for line, row in table[1:]:
        if any(row[width:]):
            raise _refusal(
                f"{name}, line {line} has {len(row)} cells under a header of {width}.",
                "Put quotes around a cell that holds the delimiter.",
            )
        row += [""] * width  # noqa: PLW2901
        if any(row) and _column(row[date or 0 :][:1], _DATES) is None:
            rows.append((line, row[date or 0], None if decision is None else row[decision]))
    return rows


def _column(row: list[str], names: str) -> int | None:
    keys = [re.sub(r"[^a-z]", "", cell.lower()) for cell in row]
    return next((keys.index(name) for name in names.split() if name in keys), None)


def _refusal(what: str, cure: str) -> RepriseError:
    return RepriseError(what, cure, Cause.INVALID_ARGUMENT)
