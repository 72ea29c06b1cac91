"""What became of every line, so that none is dropped silently."""

import collections
import threading
from dataclasses import dataclass, field

import polars as pl

_EXAMPLES = 3
_QUOTED = 60

KINDS = ("allocations", "steps", "never_started", "duplicates", "unreadable")
"""Each row is one of these."""


@dataclass
class _Trouble:
    count: int = 0
    lines: list[int] = field(default_factory=list)
    example: str = ""


class Ledger:
    def __init__(self, discreet: bool = False) -> None:
        """If `discreet`, notes quote nothing from a file, nor its name."""
        self.counts: collections.Counter[str] = collections.Counter()
        self._counting = threading.Lock()
        self._discreet = discreet
        self._files: list[str] = []
        self._troubles: dict[tuple[str, str], _Trouble] = {}
        self._remarks: list[str] = []

    def begin(self, name: str) -> None:
        self._files.append(f"file {len(self._files) + 1}" if self._discreet else name)

    @property
    def file(self) -> str:
        return self._files[-1]

    def remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.append(text)

    def trouble(self, what: str, rows: pl.DataFrame) -> None:
        """`rows` has the line's number, then the text to quote. `what` follows "3 rows"."""
        if rows.is_empty():
            return
        trouble = self._troubles.setdefault((self.file, what), _Trouble(example=rows[0, 1] or ""))
        trouble.count += rows.height
        trouble.lines = (trouble.lines + rows[:_EXAMPLES, 0].to_list())[:_EXAMPLES]

    def unreadable(self, why: str, rows: pl.DataFrame) -> None:
        with self._counting:  # Both the thread that splits and the one that reads cells do.
            self.counts["unreadable"] += rows.height
        self.trouble(f"left out as unreadable: {why}", rows)

    def notes(self) -> list[str]:
        notes = []
        for file, what in sorted(self._troubles, key=self._place):
            trouble = self._troubles[file, what]
            many = trouble.count > 1
            lines = ", ".join(map(str, trouble.lines)) + (", ..." * (trouble.count > _EXAMPLES))
            example = trouble.example[:_QUOTED] + "..." * (len(trouble.example) > _QUOTED)
            quoted = "" if self._discreet or not example else f': "{example}"'
            rows = f"{trouble.count:,} row{'s' * many}"
            notes.append(f"{file}: {rows} {what} (line{'s' * many} {lines}{quoted}).")
        return notes + self._remarks

    def _place(self, key: tuple[str, str]) -> tuple[int, list[int], str]:
        return self._files.index(key[0]), self._troubles[key].lines, key[1]

    def summary(self) -> dict[str, int]:
        kinds = {kind: self.counts[kind] for kind in KINDS}
        return {"read": sum(kinds.values()), **kinds, "other_lines": self.counts["other_lines"]}
