"""Figures in words. One that is unknown is a dash."""

import datetime
from typing import Any

from reprise_proto.units import format_duration

UNKNOWN = "-"


def amount(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 99.95 or value == int(value) else f"{round(value, 3):.3g}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.0%}" if share >= 0.0995 or not share else f"{share:.1%}"


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_duration(seconds)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def day_and_month(date: str) -> str:
    day = datetime.date.fromisoformat(date)
    return f"{day.day} {day:%b}"


def period(window: dict[str, Any]) -> str:
    days = window["days"]
    length = f"{days:.0f} days" if days >= 2 else format_duration(round(days * 86400))
    return f"{window['start'][:10]} to {window['end'][:10]} ({length})"


def rows_read(rows: dict[str, int]) -> str:
    return (
        f"{counted(rows['read'], 'row')} read: {counted(rows['allocations'], 'allocation')}, "
        f"{counted(rows['steps'], 'step')}, {rows['never_started']:,} never started, "
        f"{rows['duplicates']:,} seen twice, {rows['unreadable']:,} unreadable."
    )
