"""What `screen` and `compare` share: their flags, and how a report reaches the terminal."""

import contextlib
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reprise_cli import report
from reprise_cli.options import Text, flag
from reprise_core.settings import Settings, load_settings
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.text import shown

if TYPE_CHECKING:
    from reprise_advisor.pages.document import Document, Table

_FILES = ("html", "csv", "plan", "save", "exceptions", "checkpoints")

Html = Annotated[Text, flag("FILE", "Write the report as one page, with charts.")]
Anonymize = Annotated[
    bool | None, typer.Option("--anonymize", help="Hide users, accounts and job names.")
]
Format = Annotated[Text, flag("COLUMNS", "Of a file with no header, as given to sacct.")]
Delimiter = Annotated[Text, flag("TEXT", "Between cells, if the header does not show it.")]
Dates = Annotated[Text, flag("dmy|mdy", "Whether 01/02/2025 has the day or the month first.")]
LongQos = Annotated[Text, flag("NAMES", "The QOS that grant exceptions, with commas.")]
ResubmitWithin = Annotated[Text, flag("TIME", "How soon a new try follows. Default 72h.")]


def settings_of(flags: dict[str, Any], inputs: Sequence[Path], outputs: Sequence[str]) -> Settings:
    """Also checks the files to be written, before the long read and before one is overwritten."""
    settings = load_settings(**flags)
    named = {key: path for key in _FILES if key in flags and (path := getattr(settings, key))}
    for key in named.keys() & outputs:
        path = named[key]
        others = [*inputs, *(other for name, other in named.items() if name != key)]
        if os.path.realpath(path) in map(os.path.realpath, others):
            problem = "which this command already uses"
        elif path.is_dir() or not path.parent.is_dir():
            problem = "which is a folder" if path.is_dir() else "whose folder does not exist"
        else:
            continue
        raise RepriseError(
            f"--{key} names {path}, {problem}.", "Name another file.", Cause.INVALID_ARGUMENT
        )
    return settings


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """An error may quote a user's file, which must not steer the terminal."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RepriseError(
            f"reading accounting needs the package {error.name}.",
            "Install Reprise with the extra `screen` or `all`: pip install '.[screen]'",
        ) from None
    except RepriseError as error:
        what = "\n".join(map(shown, error.what.split("\n")))
        raise RepriseError(what, error.cure, error.cause) from None


def present(settings: Settings, result: dict[str, Any], document: "Document") -> None:
    if settings.html:
        from reprise_advisor.pages.html import write_html

        write_html(settings.html, document)
    if settings.as_json:
        report.print_json(_rounded(result))
    else:
        _print(document)
    sys.stdout.flush()
    for note in document.notes:
        print(f"reprise: {shown(note)}", file=sys.stderr)


def _rounded(value: Any) -> Any:
    """The last digits of a sum depend on the order in which the threads added it up."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return round(value, 6) if isinstance(value, float) else value


def _print(document: "Document") -> None:
    from reprise_advisor.pages.document import Items, Table, Text

    _paragraph(f"{document.title}. {document.subtitle}")
    print()
    report.print_table([(f"  {tile.figure}", tile.label) for tile in document.tiles])
    print()
    _paragraph(document.lead)
    for section in document.sections:
        print(f"\n== {section.title}")
        for block in section.blocks:
            if isinstance(block, Table):
                print()
                _table(block)
            elif isinstance(block, Text):
                print()
                _paragraph(block.text)
            elif isinstance(block, Items):
                for item in block.items:
                    _paragraph(item, "  - ")


def _paragraph(text: str, bullet: str = "") -> None:
    width = min(100, shutil.get_terminal_size().columns)
    indents = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    print(textwrap.fill(shown(text), width, break_on_hyphens=False, **indents))  # type: ignore[arg-type]


def _table(table: "Table") -> None:
    """A last column of sentences goes under each row, so that lines stay short."""
    from rich.cells import cell_len

    rows = [[heading.lstrip(">").upper() for heading in table.headings]]
    rows += [[shown(str(getattr(c, "text", c))) for c in row] for row in table.rows]
    below = [row.pop() if table.ends_in_prose else "" for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row, prose in zip(rows, ["", *below[1:]], strict=True):
        cells = []
        for text, width, heading in zip(row, widths, table.headings, strict=False):
            gap = " " * (width - cell_len(text))
            cells.append(gap + text if heading.startswith(">") else text + gap)
        print("  ".join(cells).rstrip())
        if prose:
            _paragraph(prose, " " * 5)
