"""This process's mounts."""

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


def mounts(proc: Path = Path("/proc")) -> list[Mount]:
    """Latest first, since the last mount on a folder is the one that shows."""
    return [_parsed(line) for line in reversed((proc / "self/mountinfo").read_bytes().splitlines())]


def _parsed(line: bytes) -> Mount:
    root, point, *_, kind, _, options = map(_unescaped, line.split(b" ")[3:])
    return Mount(Path(root), Path(point), kind, options.split(","))


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
