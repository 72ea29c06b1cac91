"""Finding a process's cgroups in the file system, under v1 and v2 alike."""

from pathlib import Path, PurePosixPath

from reprise_proto.errors import RepriseError


def foreign_cgroups(pid: int) -> list[Path]:
    """The folders of the cgroups that `pid` is in and this process is not."""
    own = Path("/proc/self/cgroup").read_text().splitlines()
    theirs = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    return [_folder(line, mounts) for line in theirs if line not in own]


def _folder(line: str, mounts: list[list[str]]) -> Path:
    _, controllers, name = line.split(":", 2)
    group = PurePosixPath(name)
    for mount in reversed(mounts):
        kind, options = mount[mount.index("-") + 1], mount[-1].split(",")
        same_hierarchy = (
            kind == "cgroup" and set(controllers.split(",")) <= set(options)
            if controllers
            else kind == "cgroup2"
        )
        if same_hierarchy and group.is_relative_to(mount[3]):
            inside = group.relative_to(mount[3])
            if ".." not in inside.parts:
                return Path(mount[4], inside)
    raise RepriseError(
        f"the agent cannot reach the job's cgroup {name} ({controllers or 'v2'}).",
        "Run the agent where the whole of /sys/fs/cgroup is mounted.",
    )
