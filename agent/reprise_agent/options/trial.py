"""How `reprise screen` and `reprise compare` read accounting, and what they write."""

from typing import Annotated

from pydantic import BaseModel, PlainValidator

from reprise_agent.options.values import PATH, Duration, Location, Switch, Text, listed, text_of


def _delimiter(value: object) -> str:
    if not isinstance(value, str) or not value or "\n" in value:
        raise ValueError("expected the text that separates the cells of a line")
    return "\t" if value in ("tab", "\\t") else value


def _date_order(value: object) -> str:
    order = str(value).strip().lower()
    if order not in ("dmy", "mdy"):
        raise ValueError("expected dmy (day first) or mdy (month first)")
    return order


def _names(value: object) -> tuple[str, ...]:
    names = (name.strip() for item in listed(value) for name in text_of(item).split(","))
    return tuple(filter(None, names))


File = Annotated[Location | None, PATH]


class TrialOptions(BaseModel):
    format: Text | None = None
    delimiter: Annotated[str, PlainValidator(_delimiter)] | None = None
    dates: Annotated[str, PlainValidator(_date_order)] | None = None
    last: Duration = 90 * 86400.0
    resubmit_within: Duration = 72 * 3600.0
    overhead: Duration = 60.0
    long_qos: Annotated[tuple[str, ...], PlainValidator(_names)] = ()
    anonymize: Switch = False
    html: File = None
    csv: File = None
    plan: File = None
    save: File = None
    exceptions: File = None
    checkpoints: File = None
