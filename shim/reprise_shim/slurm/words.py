"""Splitting a command line as Slurm's commands do, without knowing all of their options."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    name: str
    """Without dashes, and as far as it was spelled out."""
    value: str | None
    words: tuple[str, ...]
    """What says the same on another command line."""

    def is_(self, short: str, long: str, least: int = 0) -> bool:
        """`least` is how many letters tell `long` from all other options."""
        if not self.words[0].startswith("--"):
            return self.name == short
        return long.startswith(self.name) and len(self.name) >= (least or len(long))


@dataclass(frozen=True)
class Grammar:
    """Every other option takes a value, which may be the next word."""

    switches: str
    optional: str
    """The letters whose value, if any, is attached."""
    long_switches: Collection[str]
    """Their value, if any, follows an equals sign."""

    def split(self, words: Sequence[str]) -> tuple[list[Option], list[str]]:
        """The options, and all from the first word that is none."""
        options: list[Option] = []
        rest = iter(words)
        for word in rest:
            if word == "--":
                break
            if word == ":":  # Between the parts of a heterogeneous job.
                options.append(Option(word, None, (word,)))
            elif word.startswith("--"):
                options.append(self._long(word, rest))
            elif word.startswith("-") and word != "-":
                options.extend(self._short(word, rest))
            else:
                return options, [word, *rest]
        return options, list(rest)

    def _long(self, word: str, rest: Iterator[str]) -> Option:
        name, equals, value = word[2:].partition("=")
        if equals:
            return Option(name, value, (word,))
        if any(switch.startswith(name) for switch in self.long_switches):
            return Option(name, None, (word,))
        following = next(rest, None)
        return Option(name, following, (word,) if following is None else (word, following))

    def _short(self, word: str, rest: Iterator[str]) -> Iterator[Option]:
        for index, letter in enumerate(word[1:], start=2):
            if letter in self.switches:
                yield Option(letter, None, (f"-{letter}",))
            elif word[index:] or letter in self.optional:
                yield Option(letter, word[index:] or None, (f"-{letter}{word[index:]}",))
                return
            else:
                value = next(rest, None)
                yield Option(letter, value, (f"-{letter}", *([] if value is None else [value])))


def last_value(options: Sequence[Option], short: str, long: str, least: int = 0) -> str:
    """Empty if it is not given."""
    return next((o.value or "" for o in reversed(options) if o.is_(short, long, least)), "")
