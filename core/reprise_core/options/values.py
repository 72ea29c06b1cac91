"""The kinds of value that options take, and the marks that an option can bear."""

import datetime
import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from reprise_core.options.fields import Parser
from reprise_proto.units import parse_duration, parse_rate, parse_size

_LONGEST_NAME = 80

AGENT_ONLY = "agent only"
"""Under a site nobody else may set it."""

PATH = "path"
"""Made absolute, unless it is a URL. Also each of a list."""


@dataclass(frozen=True)
class Flag:
    """It is a flag of the verbs that run a job. With no `metavar` it is a switch."""

    help: str
    metavar: str = ""
    repeatable: bool = False


def _positive(parse: Callable[[str], float], value: object) -> float:
    # TOML reads an unquoted 01:30:00 as a time of day.
    if isinstance(value, bool) or not isinstance(value, str | int | float | datetime.time):
        raise ValueError("expected a number with its unit")
    amount = parse(str(value))
    if amount <= 0:
        raise ValueError("it must be more than zero")
    return amount


def _duration(value: object) -> float:
    return _positive(parse_duration, value)


def rate_of(value: object) -> float:
    return _positive(parse_rate, value)


def _interval(value: object) -> float | str:
    word = str(value).strip().lower()
    if word in ("auto", "never"):
        return word
    try:
        return _duration(value)
    except ValueError as error:
        raise ValueError(f'{error} ("auto" and "never" are allowed too)') from None


def text_of(value: object) -> str:
    if not isinstance(value, str | Path):
        raise ValueError("expected text in quotes")
    text = str(value)
    if not text.strip():
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it contains a NUL character")
    return text


def _path(value: object) -> Path:
    return Path(text_of(value))


def _name(value: object) -> str:
    name = text_of(value)
    # Not isprintable(), which also refuses the joiners in emoji and in Persian words.
    if any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name):
        raise ValueError("it contains a character that cannot be printed")
    if len(name.encode()) > _LONGEST_NAME:
        raise ValueError(f"it is longer than {_LONGEST_NAME} bytes")
    return name


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "t", "yes", "y", "on", "1"):
        return True
    if word in ("false", "f", "no", "n", "off", "0"):
        return False
    raise ValueError("expected true or false")


def _driver_version(value: object) -> str:
    version = str(value).strip()
    if not re.fullmatch(r"\d+(\.\d+)+", version):
        raise ValueError("expected a driver's whole version, such as 580.95.05")
    return version


def _series(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[0-9]+\.[0-9]+", value.strip())):
        raise ValueError('expected two numbers in quotes, such as "4.2"')
    return value.strip()


def _size(value: object) -> int:
    return int(_positive(parse_size, value))


def whole_number(least: int, most: int) -> Parser:
    def parse(value: object) -> int:
        text = str(value).strip()
        if not (re.fullmatch("[0-9]{1,9}", text) and least <= int(text) <= most):
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return Parser(parse)


def listed(value: object) -> list[object]:
    """A variable separates the items with colons, as PATH does."""
    if isinstance(value, list | tuple):
        return list(value)
    return [item for item in text_of(value).split(os.pathsep) if item]


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(text_of, listed(value)))


def _names(value: object) -> tuple[str, ...]:
    names = (name.strip() for item in listed(value) for name in text_of(item).split(","))
    return tuple(filter(None, names))


Names = Annotated[tuple[str, ...], Parser(_names)]
Size = Annotated[int, Parser(_size)]
Texts = Annotated[tuple[str, ...], Parser(_texts)]
Duration = Annotated[float, Parser(_duration)]
Interval = Annotated[float | Literal["auto", "never"], Parser(_interval)]
Text = Annotated[str, Parser(text_of)]
Name = Annotated[str, Parser(_name)]
Location = Annotated[Path, Parser(_path)]
DriverVersion = Annotated[str, Parser(_driver_version)]
Series = Annotated[str, Parser(_series)]
Switch = Annotated[bool, Parser(_switch)]
