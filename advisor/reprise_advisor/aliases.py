"""The one way that a name from an export gets into a report, and so the one place to hide it."""

import collections
import itertools
import re
from collections.abc import Iterator

import polars as pl

_SHORTEST_INSIDE = 3
_PLACES = ("partition", "qos")


class Aliases:
    NONE = "(none)"

    def __init__(self, hiding: bool, *histories: pl.DataFrame) -> None:
        self.hiding = hiding
        self._given: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(
            lambda: itertools.count(1)
        )
        self._agreed: set[str] = set()
        self._private = {
            name.lower()
            for runs in (histories if hiding else ())
            for column in ("user", "account", "application")
            for name in runs[column].unique().to_list()
        } - {""}
        self._owners = {
            name.lower()
            for runs in (histories if hiding else ())
            for column in ("user", "account")
            for name in runs[column].unique().to_list()
            if len(name) >= _SHORTEST_INSIDE
        }

    def __call__(self, kind: str, name: str | None) -> str:
        """Aliases are numbered in the order of asking, which says nothing of the names."""
        if not name:
            return self.NONE
        if not self.hiding or (kind in _PLACES and not self._gives_away(name)):
            return name
        given = self._given[kind]
        if name not in given:
            given[name] = next(
                alias
                for number in self._numbers[kind]
                if (alias := f"{kind}-{number}") not in self._agreed
            )
        return given[name]

    def agree(self, kind: str, name: str, alias: str) -> None:
        """Keeps an alias that an earlier report gave."""
        self._given[kind][name] = alias
        self._agreed.add(alias)

    def _gives_away(self, place: str) -> bool:
        """A group's own partition or QOS is often named after it."""
        words = re.split(r"([-_.,])", place.lower())
        parts = (
            "".join(words[a:b])
            for a in range(0, len(words), 2)
            for b in range(a + 1, len(words) + 1, 2)
        )
        inside = any(owner in place.lower() for owner in self._owners)
        return inside or any(part in self._private for part in parts)
