"""Rows of fixed width, which is what sacct prints unless it is told otherwise."""

from dataclasses import dataclass

import polars as pl

from reprise_advisor.exports.fields import Field
from reprise_advisor.exports.ledger import Ledger


@dataclass
class Fixed:
    fields: list[Field]
    """Each with its width. One space follows each."""

    def __post_init__(self) -> None:
        self._starts = [0]
        for field in self.fields:
            self._starts.append(self._starts[-1] + field.width + 1)
        self._length = self._starts.pop()

    def is_whole(self, text: pl.Expr) -> pl.Expr:
        """An editor may have trimmed the spaces at its end, or a terminal added some."""
        gaps = (text.str.slice(start - 1, 1).is_in([" ", ""]) for start in self._starts[1:])
        reaches = text.str.len_bytes() > self._starts[len(self._starts) // 2]
        fits = text.str.strip_chars_end().str.len_chars() <= self._length
        return pl.all_horizontal(reaches, fits, *gaps)

    def cells(self, lines: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        text = pl.col("text")
        lines = self._joined(lines)
        wide = lines["text"].str.contains(r"[^\x00-\x7f]").arg_true()
        aligned = pl.Series(map(self._aligned, lines["text"].gather(wide)), dtype=pl.String)
        lines = lines.with_columns(lines["text"].scatter(wide, aligned))
        ledger.unreadable(
            "it does not line up with the columns", lines.filter(~self.is_whole(text))
        )
        return lines.filter(self.is_whole(text)).select(
            "line",
            *(
                text.str.slice(start, field.width).str.strip_chars().alias(field.name)
                for start, field in zip(self._starts, self.fields, strict=True)
                if field.read
            ),
        )

    def _joined(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Line breaks in a name give lines that together are exactly as long as one."""
        short = lines["text"].str.len_bytes() < self._length - 1
        rows: list[tuple[int, str]] = []
        held: list[tuple[int, str]] = []
        for line in lines.filter(short).iter_rows():
            held.append(line)
            while len((text := "\n".join(piece for _, piece in held)).encode()) > self._length:
                rows.append(held.pop(0))
            if len(text.encode()) == self._length:
                rows.append((held[0][0], text))
                held = []
        mended = pl.DataFrame(rows + held, lines.schema, orient="row")
        return pl.concat([lines.filter(~short), mended]).sort("line")

    def _aligned(self, text: str) -> str:
        """sacct pads by bytes. A byte that was not UTF-8 has been read as one character."""
        raw = text.replace("\ufffd", "?").encode()
        if len(raw.rstrip()) > self._length:
            return text
        cells = (
            raw[start : start + field.width + 1].decode(errors="replace").ljust(field.width + 1)
            for start, field in zip(self._starts, self.fields, strict=True)
        )
        return "".join(cells)
