"""Finding a process's cgroups in the file system, under v1 and v2 alike."""

from pathlib import Path, PurePosixPath

from reprise_agent.linux.mounts import Mount, mounts
from reprise_proto.errors import RepriseError


def foreign_cgroups(pid: int) -> list[Path]:
    """The folders of the cgroups that `pid` is in and this process is not."""
    own = Path("/proc/self/cgroup").read_text().splitlines()
    theirs = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    mounted = mounts()
    return [_folder(line, mounted) for line in theirs if line not in own]


def _folder(line: str, mounted: list[Mount]) -> Path:
    _, controllers, name = line.split(":", 2)
    group = PurePosixPath(name)
    for root, point, kind, options in mounted:
        same_hierarchy = (
            kind == "cgroup" and set(controllers.split(",")) <= set(options)
            if controllers
            else kind == "cgroup2"
        )
        if same_hierarchy and group.is_relative_to(root):
            inside = group.relative_to(root)
            if ".." not in inside.parts:
                return point / inside
    raise RepriseError(
        f"the agent cannot reach the job's cgroup {name} ({controllers or 'v2'}).",
        "Run the agent where the whole of /sys/fs/cgroup is mounted.",
    )
