"""An installed CRIU, and how to start it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Criu:
    command: tuple[str, ...]
    """What precedes CRIU's arguments. Absolute paths only, and never a shell script: it runs
    with capabilities."""

    home: Path
    """The private prefix, or the system's binary."""

    version: tuple[int, ...]
