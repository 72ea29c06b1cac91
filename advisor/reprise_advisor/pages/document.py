"""The parts of a report. All text in them is plain: whoever shows it escapes it."""

from dataclasses import dataclass, field


@dataclass
class Tile:
    figure: str
    label: str
    tone: str = ""


@dataclass
class Cell:
    text: str
    bar: float | None = None
    """Drawn beside the text, from 0 to 1."""
    tone: str = ""
    """good, bad or unsure."""
    span: "Span | None" = None


@dataclass
class Span:
    """An interval and its threshold, each from 0 to 1 across a drawing."""

    low: float
    high: float
    value: float | None
    threshold: float | None
    unchanged: float


@dataclass
class Table:
    headings: list[str]
    """One that begins with > is over numbers."""
    rows: list[list[Cell | str]]
    half: bool = False
    """It may share the page's width with the next."""
    ends_in_prose: bool = False


@dataclass
class Columns:
    """A chart, which a terminal leaves out."""

    title: str
    labels: list[str]
    values: list[float]
    texts: list[str]
    half: bool = False


@dataclass
class Text:
    text: str
    aside: bool = False


@dataclass
class Items:
    items: list[str]
    tone: str = ""


Block = Table | Columns | Text | Items


@dataclass
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)


@dataclass
class Document:
    title: str
    subtitle: str
    tiles: list[Tile]
    lead: str
    sections: list[Section]
    notes: list[str]
    """About the input. A terminal has them on stderr."""
