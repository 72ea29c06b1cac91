"""Durations, sizes and rates, as people type and read them.

A form with two plausible meanings is refused, not guessed: a misread time limit loses a job.
Every ValueError says why, and leaves naming the value and its origin to the caller.
"""

import re
from fractions import Fraction

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_LONGEST = 3650 * _DAY
_LARGEST = 2**60

_SECONDS = {
    name: Fraction(seconds)
    for names, seconds in {
        "ms msec msecs millisecond milliseconds": Fraction(1, 1000),
        "s sec secs second seconds": Fraction(1),
        "m min mins minute minutes": Fraction(_MINUTE),
        "h hr hrs hour hours": Fraction(_HOUR),
        "d day days": Fraction(_DAY),
        "w week weeks": Fraction(7 * _DAY),
    }.items()
    for name in names.split()
}

# The exponent is short so that no input can ask for a number with a billion digits.
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]*) ?")
_CLOCK = re.compile(r"([0-9]+):([0-9]{1,2}):([0-9]{1,2})")
_DAYS_AND_CLOCK = re.compile(r"([0-9]+)-([0-9]{1,2})(?::([0-9]{1,2})(?::([0-9]{1,2}))?)?")
_AMOUNT = re.compile(rf"({_NUMBER}) ?(?:([kmgtp])(i?))?(b|bytes?|bits?)?", re.I | re.A)
_PER_SECOND = re.compile(r"(?: ?/ ?(?:s|sec|second)|(?<=b)(ps))$", re.I)


def parse_duration(text: str) -> float:
    """Seconds in 30s, 1.5h, 1h30m, "2 hours", a bare number, H:MM:SS or D-HH:MM:SS."""
    text = _tidy(text).lower()
    seconds = _clock_time(text)
    if seconds is None:
        seconds = _sum_of_terms(text)
    if seconds > _LONGEST:
        raise ValueError("it is longer than ten years")
    return float(seconds)


def parse_size(text: str) -> int:
    """Bytes in 200MB, 1.5GiB, 200M or a bare number. G and GB are 10^9; Gi and GiB are 2^30."""
    return round(_bytes(_tidy(text), "a size such as 500MB or 2GiB"))


def parse_rate(text: str) -> float:
    """Bytes per second in 200MB/s, 1GiB/s or 200M. Gbit/s and Gbps are bits, and converted."""
    text = _tidy(text)
    if suffix := _PER_SECOND.search(text):
        text = text[: suffix.start()]
        if suffix[1] == "ps" and text.endswith("b"):
            text += "it"
        elif suffix[1] not in (None, "ps"):
            raise ValueError("it could mean bits or bytes; write MB/s or Mbit/s")
    return float(_bytes(text, "a rate such as 200MB/s, 1GiB/s or 10Gbit/s"))


def format_duration(seconds: float) -> str:
    """At most two units, such as 250ms, 2.5s or 1h30m."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    for small, ratio, limit, names in ((1, 60, 60, "ms"), (_MINUTE, 60, 24, "hm")):
        many, rest = divmod(round(seconds / small), ratio)
        if many < limit:
            return f"{many}{names[0]}" + (f"{rest}{names[1]}" if rest else "")
    days, hours = divmod(round(seconds / _HOUR), 24)
    return f"{days}d" + (f"{hours}h" if hours else "")


def format_size(size: float) -> str:
    """Three significant digits in decimal units, such as 1.7 GB."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.4g} PB"


def _tidy(text: str) -> str:
    """Normalise spaces, and refuse what is wrong for any unit."""
    text = " ".join(text.split()).removeprefix("+")
    if not text:
        raise ValueError("it is empty")
    if len(text) > 64:
        raise ValueError("it is too long")
    if text.startswith(("-", "\N{MINUS SIGN}")):
        raise ValueError("it is negative")
    if text.lower() in ("nan", "inf", "infinite", "infinity", "unlimited"):
        raise ValueError("it is not a finite number; leave it unset for no limit")
    if re.search(r"[0-9],[0-9]", text):
        raise ValueError("a comma could mark decimals or thousands; write 1.5 or 1500")
    return text


def _clock_time(text: str) -> Fraction | None:
    if short := re.fullmatch(r"([0-9]+):([0-9]+)", text):
        first, second = short.groups()
        raise ValueError(
            "it could mean hours and minutes or minutes and seconds; "
            f"write {first}h{second}m or {first}m{second}s"
        )
    if match := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = 0, *map(int, match.groups())
    elif match := _DAYS_AND_CLOCK.fullmatch(text):
        days, hours, minutes, seconds = map(int, match.groups("0"))
    else:
        return None
    if minutes > 59 or seconds > 59:
        raise ValueError("its minutes and seconds must be below 60")
    return Fraction(days * _DAY + hours * _HOUR + minutes * _MINUTE + seconds)


def _sum_of_terms(text: str) -> Fraction:
    if re.fullmatch(_NUMBER, text):
        return Fraction(text)
    total, position, previous = Fraction(0), 0, None
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            raise ValueError("expected a duration such as 30s, 10m, 1h30m or 2:00:00")
        number, name = term.groups()
        if not name:
            raise ValueError(f"{number} needs a unit, as in 1h30m")
        if name not in _SECONDS:
            raise ValueError(f'"{name}" is not a unit of time; use ms, s, m, h, d or w')
        unit = _SECONDS[name]
        if previous is not None and unit >= previous:
            raise ValueError("its units must go from large to small, each once, as in 1h30m")
        total, position, previous = total + Fraction(number) * unit, term.end(), unit
    return total


def _bytes(text: str, expected: str) -> Fraction:
    match = _AMOUNT.fullmatch(text)
    if match is None:
        raise ValueError(f"expected {expected}")
    number, prefix, binary, unit = match.groups("")
    # Network people write Gb for gigabits; someone who types gb just did not press Shift.
    if unit == "b" and prefix.isupper():
        stem = prefix + binary
        raise ValueError(f"{stem}b could mean bits or bytes; write {stem}B or {stem}bit")
    power = " kmgtp".index(prefix.lower())
    scale: int = (1024 if binary else 1000) ** power
    amount = Fraction(number) * scale / (8 if unit.lower().startswith("bit") else 1)
    if amount > _LARGEST:
        raise ValueError("it is larger than an exbibyte")
    return amount
