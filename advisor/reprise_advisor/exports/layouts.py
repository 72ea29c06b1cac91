"""Finding how a file is laid out: from its header, or else from --format and its rows."""

import collections
import itertools
import re

import polars as pl

from reprise_advisor.exports.delimited import Delimited, split_line
from reprise_advisor.exports.fields import COMMAND, UNNAMED, Field, each_once, field_of, known
from reprise_advisor.exports.fixed import Fixed
from reprise_proto.errors import Cause, RepriseError

Layout = Delimited | Fixed

RULE = r"^-+( -+)*\s*$"
_USUAL = ("|", ",", ";", "\t")
_KEYS = {"JobID", "JobIDRaw", "State"}
"""A header names one of these, or three other columns."""


class NoHeader(RepriseError):
    """Nothing says what the columns are."""


def from_header(text: str, following: str, delimiter: str | None) -> Layout | None:
    """None unless `text` is a header."""
    text = text.lstrip("\ufeff")
    if re.match(RULE, following) and " " in following.strip():
        spans = [dashes.span() for dashes in re.finditer("-+", following)]
        fields = [field_of(text[a:b], abbreviated=True)._replace(width=b - a) for a, b in spans]
        if _score(fields):
            return Fixed(each_once(fields))
    candidates = [delimiter] if delimiter else [*_USUAL, *_between_names(text)]
    layouts = [Delimited(each_once(_named(text, mark)), mark) for mark in candidates if text]
    for padding in ",;\t":
        bare = text.rstrip(padding)
        bare = bare[1:-1] if re.fullmatch('"[^"]+"', bare) else bare
        if bare and bare != text:
            marks = [delimiter] if delimiter else ["|", *_between_names(bare)]
            layouts += [
                Delimited(each_once(_named(bare, mark)), mark, padding)
                for mark in marks
                if mark != padding and text.endswith((padding, '"'))
            ]
    best = max(layouts, key=lambda layout: _score(layout.fields), default=None)
    return best if best and _score(best.fields) else None


def from_format(name: str, sample: list[str], format: str | None, delimiter: str | None) -> Layout:
    if not format:
        raise NoHeader(
            f"{name} has no line that names sacct's columns, such as JobID and State.",
            "If it was exported with --noheader, name its columns in order: "
            f"--format JobID,User,State,...\nTo export it anew: {COMMAND}",
            Cause.INVALID_ARGUMENT,
        )
    headings = filter(None, re.split(r"[,|\s]+", format))
    fields = each_once([field_of(heading, abbreviated=True) for heading in headings])
    if not any(field.read for field in fields):
        raise RepriseError(
            f"--format {format} names no column of sacct's that is of use.",
            "It lists the columns of a file without a header, as sacct's own --format does.",
            Cause.INVALID_ARGUMENT,
        )
    counts = {}
    for mark in [delimiter] if delimiter else [*_runs_of_punctuation(sample), *_USUAL]:
        rows = [split_line(line, mark) for line in sample]
        counts[mark] = collections.Counter(map(len, rows)).most_common(1)[0][0]
        extra = counts[mark] - len(fields)
        if extra == 1 and all(not row[-1] for row in rows if len(row) == counts[mark]):
            return Delimited([*fields, UNNAMED], mark)
        if extra == 0 or (extra > 0 and delimiter == ","):
            return Delimited(fields, mark)
    fixed = Fixed(fields)
    if pl.DataFrame({"text": sample}).select(fixed.is_whole(pl.col("text")).mean()).item() > 0.5:
        return fixed
    mark = max(counts, key=counts.__getitem__)
    raise RepriseError(
        f"--format names {len(fields)} columns, but most lines of {name} have {counts[mark]} "
        f"when split at {mark!r}.",
        "Give --format as it was given to sacct, with any %widths, and its --delimiter if any.",
        Cause.INVALID_ARGUMENT,
    )


def _named(text: str, delimiter: str) -> list[Field]:
    fields = [field_of(heading) for heading in split_line(text, delimiter)]
    return fields if any(field.name for field in fields) else [Field("?")]


def _score(fields: list[Field]) -> int:
    names = {field.name for field in fields if field.read}
    return len(names) if len(names) > 2 or (names & _KEYS and len(names) * 4 >= len(fields)) else 0


def _between_names(text: str) -> list[str]:
    """What stands between two known names. It may have letters, and so touch them."""
    found: collections.Counter[str] = collections.Counter()
    spans = []
    start = 0
    while start < min(len(text), 400):
        ends = range(min(len(text), start + 16), start + 2, -1)
        end = next((e for e in ends if text[start:e].isalpha() and known(text[start:e])), None)
        spans += [(start, end)] if end else []
        start = end or start + 1
    for (_, end), (start, _) in itertools.pairwise(spans):
        found[text[end:start]] += 1
    return [mark for mark, _ in found.most_common(4) if mark]


def _runs_of_punctuation(sample: list[str]) -> list[str]:
    runs = collections.Counter(
        re.findall(r"[^\w \"=:./+\-\[\]]+", "\n".join(sample).replace("\n", " "))
    )
    return sorted((run for run, _ in runs.most_common(3)), key=len, reverse=True)
