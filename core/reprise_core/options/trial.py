"""How `reprise screen` and `reprise compare` read accounting, and what they write."""

import datetime
from typing import Annotated

from reprise_core.options.fields import Options, Parser
from reprise_core.options.values import PATH, Duration, Location, Names, Switch, Text


def _delimiter(value: object) -> str:
    if not isinstance(value, str) or not value or "\n" in value:
        raise ValueError("expected the text that separates the cells of a line")
    return "\t" if value in ("tab", "\\t") else value


def _date_order(value: object) -> str:
    order = str(value).strip().lower()
    if order not in ("dmy", "mdy"):
        raise ValueError("expected dmy (day first) or mdy (month first)")
    return order


def _period(value: object) -> tuple[datetime.date, datetime.date]:
    try:
        first, last = (datetime.date.fromisoformat(day.strip()) for day in str(value).split(".."))
    except ValueError:
        raise ValueError("expected the first and last day, as in 2025-01-01..2025-03-31") from None
    if last < first:
        raise ValueError("it ends before it begins")
    return first, last


Period = Annotated[tuple[datetime.date, datetime.date], Parser(_period)]
File = Annotated[Location | None, PATH]


class TrialOptions(Options):
    format: Text | None = None
    delimiter: Annotated[str, Parser(_delimiter)] | None = None
    dates: Annotated[str, Parser(_date_order)] | None = None
    last: Duration = 90 * 86400.0
    resubmit_within: Duration = 72 * 3600.0
    overhead: Duration = 60.0
    long_qos: Names = ()
    before_days: Period | None = None
    after_days: Period | None = None
    anonymize: Switch = False
    html: File = None
    csv: File = None
    plan: File = None
    save: File = None
    exceptions: File = None
    checkpoints: File = None
