"""Options as annotated attributes, each with a parser of its own.

pydantic would do the same, and take longer to load than all the rest of a shim.
"""

import copy
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import cache
from typing import Self, get_args


@dataclass(frozen=True)
class Parser:
    """It takes what a user wrote, or its own result, and raises ValueError with the reason."""

    parse: Callable[[object], object]

    def __get_pydantic_core_schema__(self, *_: object) -> object:
        """So that a model's field can be of an option's type."""
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(self.parse)


class BadValue(ValueError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(reason)
        self.field = field


class Options:
    """Immutable. A class's attributes are the defaults, and an instance's are those given."""

    def __init__(self, **values: object) -> None:
        for field, value in values.items():
            parsers = [mark for mark in self.marks()[field] if isinstance(mark, Parser)]
            try:
                vars(self)[field] = None if value is None else parsers[0].parse(value)
            except ValueError as error:
                raise BadValue(field, str(error)) from None

    def __setattr__(self, field: str, value: object) -> None:
        raise AttributeError(f"{field} cannot be changed")

    @property
    def given(self) -> Set[str]:
        return vars(self).keys()

    def replace(self, **parsed: object) -> Self:
        if unknown := parsed.keys() - self.marks():
            raise KeyError(*unknown)
        vars(changed := copy.copy(self)).update(parsed)
        return changed

    @classmethod
    @cache
    def marks(cls) -> dict[str, list[object]]:
        """All that each field's type is annotated with, at any depth."""
        return {
            field: [*_marks(kind)]
            for each in reversed(cls.__mro__)
            for field, kind in getattr(each, "__annotations__", {}).items()
        }


def _marks(kind: object) -> Iterator[object]:
    for argument in get_args(kind):
        yield argument
        yield from _marks(argument)
