"""Whole numbers. Every count in accounting is whole, so 1,234 and 1.234 both mean 1234."""

import re

GROUPED = "[1-9][0-9]{0,2}(?:[,.' \u00a0\u202f\u2019][0-9]{3})+"

_GROUPED = re.compile(GROUPED)
_PLAIN = re.compile(r"([0-9]{1,10})(?:[.,]0+)?")
_KIBI = re.compile(r"([0-9]{1,4}(?:\.[0-9]+)?)K")


def number(text: str) -> int | None:
    if _GROUPED.fullmatch(text):
        text = re.sub("[^0-9]", "", text)
    if plain := _PLAIN.fullmatch(text):
        return int(plain[1])
    kibi = _KIBI.fullmatch(text)  # as sacct writes 1,024 nodes and more
    return round(float(kibi[1]) * 1024) if kibi else None
