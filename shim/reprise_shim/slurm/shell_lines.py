"""The commands that a shell script is sure to come to, as far as reading it can tell.

This is no shell. Where it is in doubt it says less, since a script is refused on its word.
"""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""(?P<skipped>[ \t]+|\\\n|\#[^\n]*)
    |(?P<here><<-?(?!<)[ \t]*(?P<end>(?:[^\s;&|()<>'"]|'[^']*'|"[^"]*")+))
    |(?P<redirection>[0-9]*(?:<<<|[<>]&|&?>>?|<))
    |(?P<operator>\n|&&|\|\||[;&|()])
    |(?P<word>(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|\$\{[^}]*\}|[^\s;&|()<>'"`\\])+)""",
    re.X | re.S,
)
_EXPANDS = re.compile(r"[$`*?\[{~]")
_OPENERS = {
    **dict.fromkeys(("for", "while", "until", "select"), "done"),
    "if": "fi",
    "case": "esac",
    "{": "}",
    "(": ")",
}
_LEADERS = ("if", "then", "elif", "else", "while", "until", "do", "{", "!", "time")
"""A command may follow each."""


@dataclass(frozen=True)
class Command:
    words: list[str]
    """As they are written."""

    certain: bool
    """It begins a line outside of any block, and the script has no other way if it fails."""

    @property
    def literal(self) -> list[str]:
        """Its words, up to the first that the shell would expand."""
        expanded = (place for place, word in enumerate(self.words) if _EXPANDS.search(word))
        return shlex.split(" ".join(self.words[: next(expanded, None)]).replace("\\\n", ""))


def commands(script: bytes) -> Iterator[Command]:
    """In order, until the script may have ended well."""
    text = os.fsdecode(script) + "\n"
    closers: list[str] = []
    words: list[str] = []
    line: list[Command] = []
    operators: list[str] = []
    first = False
    for kind, token, begins_line in _tokens(text):
        if kind == "word" and token == "{" and words[:1] == ["function"]:
            words = []
            _keyword(token, closers)
        elif kind == "word" and (words or not _keyword(token, closers)):
            first = first if words else begins_line and not (closers or operators)
            words.append(token)
        elif kind == "operator":
            if _may_end_well(words, operators):
                return
            line += [Command(words, first)] if words else []
            if token in "()":
                _keyword(token, closers)
            if token != "\n":
                operators.append(token)
            elif words or operators[-1:] not in (["&&"], ["||"], ["|"]):
                yield from (Command(c.words, c.certain and "||" not in operators) for c in line)
                line, operators = [], []
            words = []


def _may_end_well(words: list[str], operators: list[str]) -> bool:
    if words[:1] == ["exit"]:
        fails = re.fullmatch(r"[1-9][0-9]*", "".join(words[1:]))
        return not (fails or (operators[-1:] == ["||"] and not words[1:]))
    return words[:1] == ["exec"] and len(words) > 1


def _keyword(token: str, closers: list[str]) -> bool:
    """Follows the blocks."""
    if token in _OPENERS:
        closers.append(_OPENERS[token])
    elif closers[-1:] == [token]:
        closers.pop()
        return True
    return token in _LEADERS


def _tokens(text: str) -> Iterator[tuple[str, str, bool]]:
    """Each with its kind, and whether it begins a line. Redirections are left out."""
    place, ends, target = 0, [], False
    while found := _TOKEN.match(text, place):
        begins_line, place = text[place - 1 : place] == "\n", found.end()
        if found["here"]:
            ends.append(re.sub(r"""['"\\]""", "", found["end"]))
        elif found["redirection"] or (target and found["word"]):
            target = bool(found["redirection"])
        elif not found["skipped"]:
            target = False
            yield found.lastgroup or "", found[0], begins_line
        while found[0] == "\n" and ends:
            last = re.compile(rf"^\t*{re.escape(ends.pop(0))}\n", re.M).search(text, place)
            place = last.end() if last else len(text)
