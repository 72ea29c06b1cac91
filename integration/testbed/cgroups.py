"""A cgroup subtree for each host, which it takes for the whole tree. Under v1 or v2."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")
_SLURM_CONTROLLERS = {"cpuacct", "cpuset", "devices", "freezer", "memory"}
_LEAF = "init.scope"
"""Under v2 a cgroup has either processes or controllers for its children."""

_JOIN = f"""
while [ "$1" != -- ]; do
    if [ -d "$1/{_LEAF}" ]; then group=$1/{_LEAF}; else group=$1; fi
    echo 0 >"$group/cgroup.procs"
    shift
done
shift; exec "$@"
"""

# Slurm expects the slice that systemd would have made.
_DELEGATE = f"""
mkdir "$1/{_LEAF}" "$1/system.slice"
echo 0 >"$1/{_LEAF}/cgroup.procs"
for group in "$1" "$1/system.slice"; do
    sed 's/[^ ]*/+&/g' "$group/cgroup.controllers" >"$group/cgroup.subtree_control"
done
shift; exec "$@"
"""


@dataclass(frozen=True)
class Hierarchy:
    mount: Path
    controllers: frozenset[str]
    """As /proc/self/cgroup names them. The v2 hierarchy has none."""
    base: Path
    """The caller's cgroup. Under v2 alone, where that can pass no controller on, the root."""


def only_v2() -> bool:
    return (_MOUNT / "cgroup.controllers").exists()


def hierarchies() -> Iterator[Hierarchy]:
    """All that are mounted."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    memberships = {
        frozenset(filter(None, names.split(","))): path
        for _, names, path in (line.split(":", 2) for line in lines)
    }
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        if kind in ("cgroup", "cgroup2") and mount.is_relative_to(_MOUNT):
            named = (names for names in memberships if names & {*options.split(",")})
            controllers = next(named, frozenset[str]())
            own = Path(memberships[controllers]).relative_to(root)
            yield Hierarchy(mount, controllers, mount if only_v2() else mount / own)


def require() -> None:
    """Raises unless hosts can be given the controllers that Slurm and the kubelet need."""
    if only_v2():
        try:
            _pass_controllers_on(_MOUNT)
        except OSError as error:
            raise RuntimeError(
                f"The testbed cannot enable the controllers of {_MOUNT}: {error.strerror}. In a "
                "container, mount it writable and keep every process in a cgroup below it."
            ) from None
    elif missing := _SLURM_CONTROLLERS.difference(*(each.controllers for each in hierarchies())):
        raise RuntimeError(f"The testbed needs the cgroup controllers {', '.join(missing)}.")


def create(site: str, host: str, *, everywhere: bool = False) -> dict[Path, Path]:
    """Make a host's cgroups, by default where Slurm looks. Returns them by mount point."""
    require()
    groups = {}
    for hierarchy in hierarchies():
        if not (everywhere or only_v2() or hierarchy.controllers & _SLURM_CONTROLLERS):
            continue
        for group in (hierarchy.base / site, hierarchy.base / site / host):
            if group.exists():
                continue
            group.mkdir()
            if only_v2():
                _pass_controllers_on(group.parent)
            if "cpuset" in hierarchy.controllers:  # a new cpuset is empty, and admits nobody
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (group / name).write_text((group.parent / name).read_text())
        groups[hierarchy.mount] = hierarchy.base / site / host
    return groups


def joining(groups: Sequence[Path]) -> list[str]:
    """A prefix that runs a command in these cgroups."""
    return ["sh", "-ec", _JOIN, "sh", *map(str, groups), "--"]


def rooted_at(groups: Sequence[Path]) -> list[str]:
    """A prefix for a host's first process, which has joined them. They must be new."""
    delegating = ["sh", "-ec", _DELEGATE, "sh", *map(str, groups)] if only_v2() else []
    return ["unshare", "--cgroup", *delegating] if groups else []


def _pass_controllers_on(group: Path) -> None:
    available = (group / "cgroup.controllers").read_text().split()
    (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))


def thaw(site: str) -> None:
    """Under v1 a frozen process outlives even SIGKILL."""
    for hierarchy in hierarchies():
        if "freezer" in hierarchy.controllers:
            for state in (hierarchy.base / site).rglob("freezer.state"):
                state.write_text("THAWED")


def remove(site: str) -> bool:
    """Remove a site's cgroups, or as SITE/HOST a host's. False while some still hold processes."""
    tops = [hierarchy.base / site for hierarchy in hierarchies()]
    for top in tops:
        for group in sorted(top.glob("**"), reverse=True):
            with contextlib.suppress(OSError):  # busy, which the result reports
                group.rmdir()
    return not any(top.exists() for top in tops)
