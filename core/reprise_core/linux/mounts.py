"""A process's mounts."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    root: Path
    """The folder of the file system that shows at `point`."""
    point: Path
    kind: str
    options: list[str]
    """The file system's own."""
    device: str = ""
    writable: bool = True


def mounts(proc: Path = Path("/proc"), process: int | str = "self") -> list[Mount]:
    """Latest first, since the last mount on a folder is the one that shows."""
    lines = (proc / f"{process}/mountinfo").read_bytes().split(b"\n")  # A path may hold a \r.
    return [_parsed(line) for line in reversed(lines) if line]


def _parsed(line: bytes) -> Mount:
    device, root, point, flags, *_, kind, _, options = map(_unescaped, line.split(b" ")[2:])
    writable = flags.startswith("rw") and options.startswith("rw")
    return Mount(Path(root), Path(point), kind, options.split(","), device, writable)


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
