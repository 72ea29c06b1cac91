"""What a check looks at, and what it answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reprise_core.settings import Settings


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warn", "fail"]
    found: str
    cure: str = ""


@dataclass(frozen=True)
class CheckedNode:
    settings: Settings
    is_root: bool
    root: Path = Path("/")
    """Where /proc and /sys are."""

    @property
    def rootless(self) -> bool:
        """Whether the caller's jobs get no help from root."""
        return not self.is_root and self.settings.site is None

    def has(self, path: str) -> bool:
        try:
            return (self.root / path).exists()
        except OSError:
            return False

    def read(self, path: str) -> str | None:
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return None

    def sysctl(self, name: str) -> str | None:
        return self.read("proc/sys/" + name.replace(".", "/"))
