"""Finding a process's cgroups in the file system, under v1 and v2 alike."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from reprise_agent.linux.mounts import Mount, mounts
from reprise_proto.errors import RepriseError


class Cgroup(NamedTuple):
    controllers: tuple[str, ...]
    """Empty under v2."""
    name: PurePosixPath

    def folders(self, mounted: list[Mount]) -> list[Path]:
        """Its own, and then those above it as far as they are mounted. Empty if it is not."""
        for root, point, kind, options in mounted:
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


def _folder(group: Cgroup, mounted: list[Mount]) -> Path:
    if folders := group.folders(mounted):
        return folders[0]
    hierarchy = ",".join(group.controllers) or "v2"
    raise RepriseError(
        f"the agent cannot reach the job's cgroup {group.name} ({hierarchy}).",
        "Run the agent where the whole of /sys/fs/cgroup is mounted.",
    )
