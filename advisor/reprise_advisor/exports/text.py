"""The cells of an export in text, a block of lines at a time, so that memory stays bounded."""

from collections.abc import Iterator
from typing import TextIO

import polars as pl

from reprise_advisor.exports import layouts
from reprise_advisor.exports.ledger import Ledger

BLOCK = 8 << 20

_SAMPLE = 200
_LOOK_BACK = 2000
_BLANK = r'^[\s,;|"\x1a\x00]*$'
_MESSAGE = r"^sacct: "


class TextExport:
    """Exports that were put together with `cat` may each have their own header."""

    def __init__(
        self, name: str, format: str | None, delimiter: str | None, ledger: Ledger
    ) -> None:
        self._name, self._format, self._delimiter, self._ledger = name, format, delimiter, ledger
        self._layout: layouts.Layout | None = None
        self._headers: dict[tuple[str, bool], layouts.Layout | None] = {}

    def cells(self, start: str, rest: TextIO) -> Iterator[pl.DataFrame]:
        held = pl.DataFrame(schema={"line": pl.UInt32, "text": pl.String})
        number, text = 1, start + rest.readline()
        while text:
            following = rest.read(BLOCK) + rest.readline()
            texts = pl.Series("text", [text.removesuffix("\n")]).str.split("\n").explode()
            lines = pl.concat([held, texts.to_frame().with_row_index("line", number)])
            number += len(texts)
            cut = self._safe_cut(lines) if following else lines.height
            yield from self._sections(lines[:cut])
            held, text = lines[cut:], following

    def _safe_cut(self, lines: pl.DataFrame) -> int:
        """Between two whole rows, since a row may have several lines."""
        tail = lines.tail(_LOOK_BACK)
        if self._layout is None:
            return max(0, lines.height - _LOOK_BACK) and self._first_cut(lines)
        whole = tail.select(self._layout.is_whole(pl.col("text")) & _has_digits()).to_series()
        cuts = (whole & whole.shift(1)).arg_true()
        return lines.height - tail.height + cuts[-1] if len(cuts) else lines.height

    def _first_cut(self, lines: pl.DataFrame) -> int:
        self._find_layout(lines, self._headers_in(lines))
        return self._safe_cut(lines)

    def _find_layout(self, lines: pl.DataFrame, headers: dict[int, layouts.Layout]) -> None:
        """Rows that come before the first header, as after `sort`, have its layout."""
        if headers:
            self._layout = next(iter(headers.values()))
        elif sample := _content(lines)["text"].head(_SAMPLE).to_list():
            self._layout = layouts.from_format(self._name, sample, self._format, self._delimiter)

    def _headers_in(self, lines: pl.DataFrame) -> dict[int, layouts.Layout]:
        """A row has a cell that begins with a digit, and a header has none."""
        found = {}
        texts = lines["text"]
        for index in lines.select((~_has_digits()).arg_true()).to_series():
            following = texts[index + 1] if index + 1 < len(texts) else ""
            key = texts[index], following.startswith("-")
            if key not in self._headers:
                self._headers[key] = layouts.from_header(key[0][:4000], following, self._delimiter)
            if layout := self._headers[key]:
                found[index] = layout
        return found

    def _sections(self, lines: pl.DataFrame) -> Iterator[pl.DataFrame]:
        headers = self._headers_in(lines)
        if self._layout is None:
            self._find_layout(lines, headers)
        self._ledger.counts["other_lines"] += len(headers)
        if headers and lines[0, "line"] == 1:
            lines = self._without_titles(lines, next(iter(headers)))
        pending: list[pl.DataFrame] = []
        start = 0
        for index, layout in headers.items():
            pending.append(lines[start:index])
            start = index + 1
            if layout is not self._layout:
                yield from self._cells(pl.concat(pending))
                self._layout, pending = layout, []
        yield from self._cells(pl.concat([*pending, lines[start:]]))

    def _without_titles(self, lines: pl.DataFrame, header: int) -> pl.DataFrame:
        """They become blank lines. A title has few cells, even if it was padded with empty ones."""
        assert self._layout
        text = pl.col("text")
        is_row = self._layout.is_whole(text.str.strip_chars_end(",;\t")) & _has_digits()
        return lines.with_columns(
            pl.when(is_row | (pl.col("line") > header)).then(text).otherwise(pl.lit(""))
        )

    def _cells(self, lines: pl.DataFrame) -> Iterator[pl.DataFrame]:
        rows = _content(lines)
        self._ledger.counts["other_lines"] += lines.height - rows.height
        if rows.height < lines.height:
            said = lines.filter(pl.col("text").str.contains(_MESSAGE))
            self._ledger.trouble("with a message from sacct, so jobs may be missing", said)
        if rows.height and self._layout:
            yield self._layout.cells(rows, self._ledger)


def _content(lines: pl.DataFrame) -> pl.DataFrame:
    other = lines["text"].str.contains(f"{_BLANK}|{_MESSAGE}|{layouts.RULE}")
    return lines.filter(~other) if other.any() else lines


def _has_digits() -> pl.Expr:
    return pl.col("text").str.contains("(?:^|[^A-Za-z%0-9-])[0-9]|[0-9]:[0-9]")
