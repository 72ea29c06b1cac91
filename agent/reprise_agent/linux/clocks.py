"""The clocks that count from boot, which a restored job must find where it left them."""

import time
from pathlib import Path

_CLOCKS = {"monotonic": time.CLOCK_MONOTONIC, "boottime": time.CLOCK_BOOTTIME}
_SECOND = 1_000_000_000


def read_clocks(pid: int) -> dict[str, int]:
    """Nanoseconds, as `pid` would read them now."""
    theirs = _offsets(str(pid))
    return {name: now + theirs.get(name, 0) for name, now in _host_clocks().items()}


def offsets_for(clocks: dict[str, int]) -> str | None:
    """What makes a new time namespace read `clocks` now. None if the kernel has no such thing."""
    if not _offsets("self"):
        return None
    return "".join(
        "{} {} {}\n".format(name, *divmod(clocks[name] - now, _SECOND))
        for name, now in _host_clocks().items()
    )


def _host_clocks() -> dict[str, int]:
    own = _offsets("self")
    return {name: time.clock_gettime_ns(id_) - own.get(name, 0) for name, id_ in _CLOCKS.items()}


def _offsets(process: str) -> dict[str, int]:
    if not Path("/proc/self/timens_offsets").exists():
        return {}
    rows = map(str.split, Path(f"/proc/{process}/timens_offsets").read_text().splitlines())
    return {name: int(seconds) * _SECOND + int(rest) for name, seconds, rest in rows}
