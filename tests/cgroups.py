"""Where a host can freeze processes, as a scheduler does to suspend a job."""


def freezer_mount(host, hierarchy):
    """The top of the hierarchy "v1" or "v2", or None if the machine lacks it."""
    for line in host.run(["cat", "/proc/mounts"]).stdout.splitlines():
        _, top, kind, options, *_ = line.split()
        if kind == "cgroup2" if hierarchy == "v2" else kind == "cgroup" and "freezer" in options:
            return top
    return None
