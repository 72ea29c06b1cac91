"""Durations in seconds. `10:30` is refused: a spreadsheet means hours by it, Slurm minutes."""

import re

import polars as pl

from reprise_advisor.cells.distinct import by_value
from reprise_advisor.cells.moments import DAY
from reprise_advisor.cells.numbers import number

NO_LIMIT = ("", "UNLIMITED", "INFINITE", "Partition_Limit", "Partition+", "INVALID")

_LONGEST = 2**31 - 1
_CLOCK = re.compile(
    r"(?:(?P<days>[0-9]{1,5})(?:-| days?,? |\.)"
    r"|(?P<zero>1899-12-3[01]|1900-01-00)[t ]|1900-01-(?P<january>[0-9]{2})[t ])?"
    r"(?P<hours>[0-9]{1,6}):(?P<minutes>[0-5][0-9])"
    r"(?::(?P<seconds>[0-5][0-9])(?:[.,][0-9]+)?)?\s?(?:(?P<half>[ap])\.?m\.?)?"
)
_DAYS = re.compile(r"0|[0-9]{1,3}[.,][0-9]+(e-[0-9]+)?")


def clock_seconds(cells: pl.Series) -> pl.Series:
    """Of Elapsed, whose many values are read in bulk if they have the usual form."""
    text = pl.first()

    def part(offset: int) -> pl.Expr:
        return text.str.slice(offset, 2).cast(pl.Int32, strict=False)

    days = text.str.head(-9).cast(pl.Int32, strict=False).fill_null(0)
    usual = text.str.contains(r"^([0-9]{1,4}-)?[0-9]{2}:[0-5][0-9]:[0-5][0-9]$")
    total = pl.when(usual).then(days * DAY + part(-8) * 3600 + part(-5) * 60 + part(-2))
    seconds = cells.to_frame().select(total).to_series()
    odd = seconds.is_null().arg_true()
    return seconds.scatter(odd, by_value(cells.gather(odd), _seconds, pl.Int32))


def limit_seconds(cells: pl.Series) -> pl.Series:
    return by_value(cells, _seconds, pl.Int32)


def counted_seconds(cells: pl.Series, unit: int) -> pl.Series:
    """Of ElapsedRaw and TimelimitRaw."""
    counts = cells.cast(pl.Int64, strict=False)
    odd = counts.is_null().arg_true()
    seconds = counts.scatter(odd, by_value(cells.gather(odd), number, pl.Int64)).clip(-1, 2**32)
    seconds *= unit
    return seconds.set(~seconds.is_between(0, _LONGEST), None).cast(pl.Int32)


def _seconds(text: str) -> int | None:
    text = text.lower()
    if _DAYS.fullmatch(text):
        return round(min(float(text.replace(",", ".")), 999) * DAY)
    clock = _CLOCK.fullmatch(text)
    if not clock or not (clock["seconds"] or clock["half"] or clock["days"] or clock["zero"]):
        return None
    hours = int(clock["hours"])
    if clock["half"]:
        hours = hours % 12 + 12 * (clock["half"] == "p")
    days = int(clock["days"] or clock["january"] or 0)
    seconds = days * DAY + hours * 3600 + int(clock["minutes"]) * 60 + int(clock["seconds"] or 0)
    return seconds if seconds <= _LONGEST else None
