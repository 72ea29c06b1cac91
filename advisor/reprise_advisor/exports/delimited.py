"""Rows whose cells are separated by a delimiter.

sacct escapes nothing, so a CSV parser will not do: a quote in a job's name would swallow the rows
after it, and a delimiter would shift the cells. Lines are counted instead. One with the right
number of delimiters is split. The others are joined where a name held a line break, and matched
against what each column can hold. A spreadsheet's quotes count only where they enclose a cell.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from reprise_advisor.exports.fields import UNNAMED, Field, Shape
from reprise_advisor.exports.ledger import Ledger

_UNIT_SEPARATOR = "\x1f"
_QUOTED = r'"(?:[^"]|"")*"'
_HOST = r"(?:[-0-9A-Za-z_.]|\[[-0-9,]*\])"
_MOST_LINES = 2000
_SHAPES = {
    Shape.ID: r"[0-9]+_\[[^\]]*\]|[0-9]{cell}",
    Shape.STATE: r"[A-Za-z_]+(?: by [0-9]+)?\+?",
    Shape.NUMERIC: r"[0-9]{cell}|Unknown|None|UNLIMITED|Partition_Limit|INVALID|",
    Shape.WORD: r"{cell}",
    Shape.PAIRS: r"(?:[!-+\--<>-{{]+=[-0-9A-Za-z.:]*(?:,[!-+\--<>-{{]+=[-0-9A-Za-z.:]*)*)?",
    Shape.HOSTS: rf"None assigned|{_HOST}*(?:,{_HOST}+)*?",
    Shape.FLAGS: r"(?:(?:Sched|Start)[A-Za-z]*(?:,(?:Sched|Start)[A-Za-z]*)*|None)?",
    Shape.TEXT: r"(?s:.*?)",
}


@dataclass
class Delimited:
    fields: list[Field]
    delimiter: str
    padding: str = ""
    """What a spreadsheet that took each line for one cell has put around it."""

    def __post_init__(self) -> None:
        self._usual = len(self.fields) - 1
        while self.fields[-1] == UNNAMED:
            self.fields = self.fields[:-1]
        self._least = len(self.fields) - 1
        self._mark = self.delimiter if len(self.delimiter.encode()) == 1 else _UNIT_SEPARATOR
        self._escaped = rf"\x{ord(self._mark):02x}"

    def is_whole(self, text: pl.Expr) -> pl.Expr:
        return text.str.count_matches(self.delimiter, literal=True) >= self._least

    def cells(self, lines: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Takes `line` and `text`. Gives `line`, and a column for each field that is read."""
        lines = self._counted(lines)
        if (lines["count"] < self._least).any():
            lines = self._joined(lines, ledger)
        plain = (lines["count"] == self._usual) & ~lines["odd"]
        if plain.all():
            return self._split(lines)
        found = [self._split(lines.filter(plain)), *self._matched(lines.filter(~plain), ledger)]
        return pl.concat(found)

    def _counted(self, lines: pl.DataFrame) -> pl.DataFrame:
        text = pl.col("text")
        if self.padding:
            bare = text.str.strip_chars_end(self.padding)
            inner = bare.str.slice(1).str.head(-1).str.replace_all('""', '"', literal=True)
            text = pl.when(bare.str.contains(f"^{_QUOTED}$")).then(inner).otherwise(bare)
        if self._mark != self.delimiter:
            text = text.str.replace_all(self.delimiter, self._mark, literal=True)
        lines = lines.with_columns(text).with_columns(
            count=pl.col("text").str.count_matches(self._mark, literal=True),
            odd=pl.col("text").str.contains('"', literal=True),
        )
        quoted = lines["odd"].arg_true()
        unquoted = lines["text"].gather(quoted)
        unquoted = unquoted.str.replace_all(f"(^|{self._escaped}) *{_QUOTED}", "$1")
        counts = unquoted.str.count_matches(self._mark, literal=True)
        return lines.with_columns(lines["count"].scatter(quoted, counts))

    def _split(self, lines: pl.DataFrame) -> pl.DataFrame:
        wanted = [(index, field) for index, field in enumerate(self.fields) if field.read]
        parts = lines["text"].str.split_exact(self._mark, wanted[-1][0]).struct.unnest()
        mark = self._escaped
        spaced = rf" {mark}|{mark} |^ | $|\t|\xa0"
        tidy = self._tidy if lines["text"].str.contains(spaced).any() else lambda cell: cell
        cells = (tidy(pl.nth(index)).alias(field.name) for index, field in wanted)
        return parts.select(lines["line"], *cells)

    def _tidy(self, cell: pl.Expr) -> pl.Expr:
        if self._mark != self.delimiter:
            cell = cell.str.replace_all(self._mark, self.delimiter, literal=True)
        return cell.str.strip_chars()

    def _matched(self, lines: pl.DataFrame, ledger: Ledger) -> Iterator[pl.DataFrame]:
        names = [field.name for field in self.fields if field.read]
        for by_shape in (False, True):
            parts = lines["text"].str.extract_groups(self._pattern(by_shape)).struct.unnest()
            fits = parts.to_series().is_not_null()
            cells = (_unquoted(self._tidy(pl.nth(i))).alias(name) for i, name in enumerate(names))
            yield parts.select(lines["line"], *cells).filter(fits)
            if by_shape and self._mark != ",":
                name = pl.nth(names.index("JobName")) if "JobName" in names else pl.lit("")
                mended = parts.select(lines["line"], self._tidy(name)).filter(fits)
                ledger.trouble("read although a text holds the delimiter or a line break", mended)
            lines = lines.filter(~fits)
            if lines.is_empty():
                return
        self._reject(lines, ledger)

    def _reject(self, lines: pl.DataFrame, ledger: Ledger) -> None:
        why = f"the cells do not fit the {len(self.fields)} columns"
        ledger.unreadable(why, lines.select("line", self._tidy(pl.col("text"))))

    def _pattern(self, by_shape: bool, fields: int | None = None) -> str:
        cell = rf"[^{self._escaped}\n]*"
        patterns = []
        for field in self.fields[:fields]:
            shape = _SHAPES[field.shape].format(cell=cell) if by_shape else cell
            patterns.append(f"({'' if field.read else '?:'} *{_QUOTED} *|{shape})")
        end = f"(?:{self._escaped}|$)" if fields else f"{self._escaped}*$"
        return "^" + self._escaped.join(patterns) + end

    def _joined(self, lines: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
        """Each short line becomes part of a row, or is reported."""
        short = lines["count"] < self._least
        near = (short | short.shift(1) | short.shift(-1)).fill_null(False)
        pieces = lines.filter(near).with_columns(
            opens=pl.col("text").str.contains(self._pattern(True, min(2, self._least))),
            fits=pl.col("text").str.contains(self._pattern(True)),
        )
        rows, strays = self._group([_Piece(*row) for row in pieces.iter_rows()])
        self._reject(pl.DataFrame(strays, lines.schema, orient="row"), ledger)
        joined = pl.DataFrame(rows, lines.schema, orient="row")
        return pl.concat([lines.filter(~near), joined])

    def _group(self, pieces: list["_Piece"]) -> tuple[list["_Row"], list["_Row"]]:
        rows: list[list[_Piece]] = []
        strays = []
        index = 0
        while index < len(pieces):
            piece = pieces[index]
            follows = bool(rows) and rows[-1][-1].line == piece.line - 1
            ends_text = self.fields[-1].shape is Shape.TEXT and not (piece.opens and piece.count)
            unfinished = follows and piece.count and not rows[-1][-1].fits and len(rows[-1]) == 1
            if piece.count < self._least and follows and (ends_text or unfinished):
                rows[-1].append(piece)
            elif length := self._row_length(pieces[index : index + _MOST_LINES]):
                rows.append(pieces[index : index + length])
                index += length - 1
            else:
                strays.append([piece])
            index += 1
        return list(map(_row, rows)), list(map(_row, strays))

    def _row_length(self, pieces: list["_Piece"]) -> int:
        """How many of these lines make a row. None do if the first is a stray."""
        begins_text = self.fields[0].shape is Shape.TEXT
        if not (pieces[0].count >= self._least or pieces[0].opens or begins_text):
            return 0
        total = 0
        for length, piece in enumerate(pieces, 1):
            if length > 1 and piece.count >= self._least and piece.fits:
                return length if begins_text and not pieces[0].opens else 0
            total += piece.count
            if total >= self._least:
                return length
        return 0


@dataclass
class _Piece:
    line: int
    text: str
    count: int
    odd: bool
    opens: bool
    """It begins as a row does."""
    fits: bool


_Row = tuple[int, str, int, bool]


def _row(pieces: list[_Piece]) -> _Row:
    text = "\n".join(piece.text for piece in pieces)
    return pieces[0].line, text, pieces[0].count, pieces[0].odd or len(pieces) > 1


def _unquoted(cell: pl.Expr) -> pl.Expr:
    inner = cell.str.slice(1).str.head(-1).str.replace_all('""', '"', literal=True)
    return pl.when(cell.str.contains(f"^{_QUOTED}$")).then(inner.str.strip_chars()).otherwise(cell)


def split_line(text: str, delimiter: str) -> list[str]:
    """One line, such as a header. A delimiter between quotes does not split it."""
    mark = re.escape(delimiter)
    return re.findall(f"( *{_QUOTED} *|.*?){mark}", text + delimiter)
