"""Finding a process's cgroups in the file system, under v1 and v2 alike."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from reprise_core.linux.mounts import Mount, mounts
from reprise_proto.errors import RepriseError


class Cgroup(NamedTuple):
    controllers: tuple[str, ...]
    """Empty under v2."""
    name: PurePosixPath

    def folders(self, mounted: list[Mount]) -> list[Path]:
        """Its own, and then those above it as far as they are mounted. Empty if it is not."""
        for root, point, kind, options, *_ in mounted:
            same_hierarchy = (
                kind == "cgroup" and set(self.controllers) <= set(options)
                if self.controllers
                else kind == "cgroup2"
            )
            if same_hierarchy and self.name.is_relative_to(root):
                inside = self.name.relative_to(root)
                if ".." not in inside.parts:
                    return [point / folder for folder in (inside, *inside.parents)]
        return []


def cgroups_of(process: int | str, proc: Path = Path("/proc")) -> list[Cgroup]:
    """Only a line feed ends a line: a cgroup's name may hold any other byte."""
    lines = os.fsdecode((proc / f"{process}/cgroup").read_bytes()).split("\n")
    rows = (line.split(":", 2) for line in lines if line)
    return [
        Cgroup(tuple(filter(None, controllers.split(","))), PurePosixPath(name))
        for _, controllers, name in rows
    ]


def foreign_cgroups(pid: int) -> list[Path]:
    """The folders of the cgroups that `pid` is in and this process is not."""
    own, mounted = cgroups_of("self"), mounts()
    return [_folder(group, mounted) for group in cgroups_of(pid) if group not in own]


def is_frozen(pid: int) -> bool:
    """As by `scontrol suspend`, or gang scheduling."""
    with contextlib.suppress(OSError):
        mounted = mounts()
        for group in cgroups_of(pid):
            for folder in group.folders(mounted):
                if not group.controllers and _holds(folder / "cgroup.freeze", "1"):
                    return True
                if "freezer" in group.controllers and _holds(folder / "freezer.self_freezing", "1"):
                    return True
    return False


def _holds(file: Path, text: str) -> bool:
    return file.exists() and file.read_text().strip() == text


def own_folders(pid: int) -> list[bytes]:
    """Where the process finds its own cgroups, in each hierarchy that it has mounted."""
    return [bytes(folders[0]) for folders in _lineages(pid)]


class Move:
    """From the cgroups that a job had to those of another process. Their names hold a job's id.

    Go, for one, keeps its cgroup's `cpu.max` open for life.
    """

    def __init__(self, former: list[bytes], pid: int) -> None:
        """`former` is as `own_folders` gave it, or empty if that is not known."""
        self._former = [Path(os.fsdecode(folder)) for folder in former]
        self._present = _lineages(pid)
        self._mounts = tuple(bytes(folders[-1]) + b"/" for folders in self._present)

    def counterpart(self, name: bytes, exists: Callable[[bytes], object]) -> bytes | None:
        """For a file of one of the former cgroups, or of one above it."""
        if not name.startswith(self._mounts):
            return None
        path = Path(os.fsdecode(name))
        present = next(folders for folders in self._present if path.is_relative_to(folders[-1]))
        former = next((f for f in self._former if f.is_relative_to(path.parent)), None)
        if path.parent in present or (not former and exists(name)):
            return None
        above = len(former.parts) - len(path.parent.parts) if former else 0
        # A controller need not be enabled as far down as it was.
        for folder in (*present[above:], *reversed(present[:above])):
            if exists(found := bytes(folder / path.name)):
                return found
        return None


def _lineages(pid: int) -> list[list[Path]]:
    mounted = mounts(process=pid)
    return [folders for group in cgroups_of(pid) if (folders := group.folders(mounted))]


def _folder(group: Cgroup, mounted: list[Mount]) -> Path:
    if folders := group.folders(mounted):
        return folders[0]
    hierarchy = ",".join(group.controllers) or "v2"
    raise RepriseError(
        f"the agent cannot reach the job's cgroup {group.name} ({hierarchy}).",
        "Run the agent where the whole of /sys/fs/cgroup is mounted.",
    )
