"""A document as one page, with no script and nothing to fetch."""

from importlib import resources
from pathlib import Path

import jinja2

from reprise_advisor import unpacking
from reprise_advisor.pages.document import Cell, Document
from reprise_proto.text import shown


def write_html(path: Path, document: Document) -> None:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cell"] = lambda cell: cell if isinstance(cell, Cell) else Cell(cell)
    environment.filters["kind"] = lambda block: type(block).__name__
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    with unpacking.writing(path) as file:
        file.write(environment.from_string(template).render(document=document))


def _visible(value: object) -> object:
    return shown(value) if type(value) is str else value
