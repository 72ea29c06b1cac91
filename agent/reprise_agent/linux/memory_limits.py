"""The memory limits that bind a process, under cgroup v1 or v2."""

from dataclasses import dataclass
from pathlib import Path

from reprise_agent.linux.cgroups import cgroups_of
from reprise_core.linux.mounts import mounts

# Each limit's file, that of its usage, and the prefix of the hierarchical counts in memory.stat.
# Memory comes before memory plus swap, which may never be the lower of the two.
_LIMITS = {
    "memory.max": ("memory.current", ""),
    "memory.limit_in_bytes": ("memory.usage_in_bytes", "total_"),
    "memory.memsw.limit_in_bytes": ("memory.memsw.usage_in_bytes", "total_"),
}
_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Limit:
    file: Path
    size: int

    def held(self) -> int:
        """The bytes in use that the kernel cannot take back, as it can the page cache."""
        usage, prefix = _LIMITS[self.file.name]
        lines = self.file.with_name("memory.stat").read_text().splitlines()
        counts = dict(map(str.split, lines))
        cache = sum(int(counts[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
        return max(0, int(self.file.with_name(usage).read_text()) - cache)


def memory_limits(pid: int, proc: Path = Path("/proc")) -> list[Limit]:
    """From the process's own cgroup outwards. None for a process that has ended."""
    try:
        return [
            Limit(file, int(text))
            for folder in _folders(pid, proc)
            for file in (folder / name for name in _LIMITS)
            if file.exists() and (text := file.read_text().strip()) != "max"
            if int(text) < _UNLIMITED
        ]
    except (FileNotFoundError, ProcessLookupError):
        return []


def available_memory() -> int:
    """What the node can give without swapping."""
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024


def _folders(pid: int, proc: Path) -> list[Path]:
    groups = cgroups_of(pid, proc)
    version_1 = [group for group in groups if "memory" in group.controllers]
    found = version_1 or [group for group in groups if not group.controllers]
    return found[0].folders(mounts(proc)) if found else []
