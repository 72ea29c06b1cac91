"""Dates and times, as seconds since 1970 on the wall clock. sacct names no time zone."""

import calendar
import time
from typing import NamedTuple

import polars as pl

from reprise_proto.errors import Cause, RepriseError

NO_TIME = ("", "Unknown", "None", "N/A", "unknown", "none", "NaT", "NA", "NaN", "nan")
DAY = 86400

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_NUMBERS = {name: str(number) for number, name in enumerate(_MONTHS.split(), 1)}
_WRITTEN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<first>[0-9]{1,4}|[a-z]{3,9})(?P<mark>[-/. ]) ?(?P<second>[0-9]{1,2}|[a-z]{3,9})"
    r"[-/., ]+(?P<third>[0-9]{1,4})"
    r"(?:[-t, ]+(?P<hour>[0-9]{1,2})[:.](?P<minute>[0-9]{2})(?:[:.](?P<seconds>[0-9]{2})"
    r"(?:[.,][0-9]+)?)?\s?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>z|utc|[+-][0-9]{2}:?[0-9]{2})?)?$"
)
_UNIX_TIMES = (10**8, 2**32)
_SPREADSHEET_DAYS = (25569, 73050)
"""1970 to 2100, counted from the end of 1899."""


class AmbiguousDate(RepriseError):
    def __init__(self, place: str, example: str) -> None:
        super().__init__(
            f'{place}: "{example}" could have the day or the month first, '
            "and no date in the file shows which.",
            "Say which with --dates dmy or --dates mdy.",
            Cause.INVALID_ARGUMENT,
        )


class Reading(NamedTuple):
    seconds: pl.Series
    ambiguous: pl.Series
    """Where the other order of day and month gives another date."""


class Calendar:
    """Reads the dates of one file, and learns from them how it writes dates."""

    def __init__(self, name: str, order: str | None) -> None:
        self._name = name
        self._told = order
        self.order = order
        self.converted = False
        """Its times were absolute, and are now in this machine's zone."""
        self.has_minutes = False
        self.has_seconds = False

    def read(self, cells: pl.Series, guess: str = "dmy") -> Reading:
        """Null where there is no date. `guess` stands in for an order that is not known yet."""
        seconds = cells.str.to_datetime("%Y-%m-%dT%H:%M:%S", strict=False, cache=False)
        seconds = seconds.dt.epoch("s")
        if seconds.null_count() < len(cells):
            self.has_minutes = self.has_seconds = True
        ambiguous = pl.repeat(False, len(cells), eager=True)
        odd = seconds.is_null().arg_true()
        odd = odd.filter(~cells.gather(odd).is_in(NO_TIME))
        if len(odd):
            texts = cells.gather(odd).str.to_lowercase()
            written = self._written(texts, guess)
            seconds = seconds.scatter(odd, written.seconds.fill_null(self._counted(texts)))
            ambiguous = ambiguous.scatter(odd, written.ambiguous)
        return Reading(seconds, ambiguous)

    def _counted(self, texts: pl.Series) -> pl.Series:
        number = texts.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        frame = number.to_frame("n").select(
            unix=pl.when(pl.col("n").is_between(*_UNIX_TIMES)).then("n").cast(pl.Int64),
            days=pl.when(pl.col("n").is_between(*_SPREADSHEET_DAYS)).then("n"),
        )
        if frame["unix"].count() or (frame["days"] % 1 > 0).any():
            self.has_minutes = self.has_seconds = True
        days = ((frame["days"] - _SPREADSHEET_DAYS[0]) * DAY).round().cast(pl.Int64)
        return self._on_the_wall(frame["unix"]).fill_null(days)

    def _on_the_wall(self, unix: pl.Series) -> pl.Series:
        if not unix.count():
            return unix
        self.converted = True
        quarters = (unix // 900 * 900).drop_nulls().unique()
        offsets = [calendar.timegm(time.localtime(quarter)) - quarter for quarter in quarters]
        return unix + (unix // 900 * 900).replace_strict(quarters, offsets, default=None)

    def _written(self, texts: pl.Series, guess: str) -> Reading:
        parts = texts.str.extract_groups(_WRITTEN).struct.unnest()
        self.has_minutes |= bool(parts["minute"].count())
        self.has_seconds |= bool((parts["seconds"] != "00").any())
        first, second, third = (_number(name) for name in ("first", "second", "third"))
        year_first = pl.col("first").str.contains("^[0-9]{4}$")
        month_named = pl.col("first").str.contains("[a-z]")
        day_first = pl.col("second").str.contains("[a-z]") | (pl.col("mark") == ".")
        open_order = ~(year_first | month_named | day_first)
        # 24-11-13 could also begin with its year.
        shapeless = open_order & (pl.col("mark") == "-") & (third < 100)
        self._learn(parts.filter(open_order, ~shapeless).select(first, second))
        swapped = month_named | (open_order & pl.lit((self.order or guess) == "mdy"))
        year = pl.when(year_first).then(first).otherwise(third + 2000 * (third < 100))
        month = pl.when(swapped).then(first).otherwise(second)
        day = pl.when(year_first).then(third).when(swapped).then(second).otherwise(first)
        date = pl.format("{}-{}-{}", year, month, day).str.to_date("%Y-%m-%d", strict=False)
        found = parts.select(
            seconds=pl.when(~shapeless).then(date.cast(pl.Int64) * DAY + _time_of_day()),
            east=_zone(),
            ambiguous=(open_order & ~shapeless & (first != second)).fill_null(False),
        )
        seconds = self._on_the_wall(found["seconds"] - found["east"]).fill_null(found["seconds"])
        return Reading(seconds, found["ambiguous"])

    def _learn(self, dates: pl.DataFrame) -> None:
        for order, column in (("dmy", "first"), ("mdy", "second")):
            proof = dates.filter(pl.col(column) > 12, pl.min_horizontal("first", "second") <= 12)
            if proof.is_empty():
                continue
            if self.order not in (None, order):
                other = f"--dates {self._told}" if self._told else "other dates in it"
                raise RepriseError(
                    "{}: a date that begins {}/{} disagrees with {} on whether the day or the "
                    "month comes first.".format(self._name, *proof.row(0), other),
                    "Write every date the same way, best as 2025-01-31.",
                    Cause.INVALID_ARGUMENT,
                )
            self.order = order


def as_text(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _number(part: str) -> pl.Expr:
    named = pl.col(part).str.head(3).replace_strict(_NUMBERS, default=pl.col(part))
    return named.cast(pl.Int64, strict=False).alias(part)


def _time_of_day() -> pl.Expr:
    hour, minute, second = (
        pl.col(part).cast(pl.Int64).fill_null(0) for part in ("hour", "minute", "seconds")
    )
    afternoon = hour % 12 + 12 * (pl.col("half") == "p")
    valid = (hour < 24) & (minute < 60) & (second < 61)
    return pl.when(valid).then(afternoon.fill_null(hour) * 3600 + minute * 60 + second)


def _zone() -> pl.Expr:
    zone = pl.col("zone").replace({"z": "0", "utc": "0"}).str.replace(":", "").cast(pl.Int64)
    return zone.sign() * (zone.abs() // 100 * 3600 + zone.abs() % 100 * 60)
