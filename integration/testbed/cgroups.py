"""A cgroup v1 subtree for each host, so that what it makes stays under the caller's own."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SLURM_CONTROLLERS = {"cpuacct", "cpuset", "devices", "freezer", "memory"}


@dataclass(frozen=True)
class Hierarchy:
    mount: Path
    controllers: frozenset[str]
    """As /proc/self/cgroup names them. The v2 hierarchy has none."""
    own: Path
    """The caller's cgroup."""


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
        if kind in ("cgroup", "cgroup2") and mount.is_relative_to("/sys/fs/cgroup"):
            named = (names for names in memberships if names & {*options.split(",")})
            controllers = next(named, frozenset[str]())
            own = Path(memberships[controllers]).relative_to(root)
            yield Hierarchy(mount, controllers, mount / own)


def require_v1() -> None:
    missing = _SLURM_CONTROLLERS.difference(*(each.controllers for each in hierarchies()))
    if missing:
        raise RuntimeError(
            "The testbed's clusters need cgroup v1, and these controllers are not mounted as v1: "
            f"{', '.join(sorted(missing))}. Use a machine booted with "
            "systemd.unified_cgroup_hierarchy=0."
        )


def create(site: str, host: str, *, everywhere: bool = False) -> dict[Path, Path]:
    """Make a host's cgroups, by default where Slurm looks. Returns them by mount point."""
    groups = {}
    for hierarchy in hierarchies():
        if not everywhere and not hierarchy.controllers & _SLURM_CONTROLLERS:
            continue
        for group in (hierarchy.own / site, hierarchy.own / site / host):
            if group.exists():
                continue
            group.mkdir()
            if "cpuset" in hierarchy.controllers:  # a new cpuset is empty, and admits nobody
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (group / name).write_text((group.parent / name).read_text())
        groups[hierarchy.mount] = hierarchy.own / site / host
    return groups


def thaw(site: str) -> None:
    """Under v1 a frozen process outlives even SIGKILL."""
    for hierarchy in hierarchies():
        if "freezer" in hierarchy.controllers:
            for state in (hierarchy.own / site).rglob("freezer.state"):
                state.write_text("THAWED")


def remove(site: str) -> bool:
    """Remove a site's cgroups. False while some still hold processes."""
    tops = [hierarchy.own / site for hierarchy in hierarchies()]
    for top in tops:
        for group in sorted(top.glob("**"), reverse=True):
            with contextlib.suppress(OSError):  # busy, which the result reports
                group.rmdir()
    return not any(top.exists() for top in tops)
