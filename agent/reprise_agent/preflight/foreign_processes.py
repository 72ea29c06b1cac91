"""Processes that must not be dumped, or would be lost. Rights depend on this check."""

import os
from collections.abc import Iterator

from reprise_agent.job import Job
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import ALL_NAMESPACES, CONTAINER_CURE, namespace
from reprise_agent.preflight.steps import find_steps
from reprise_core.linux import processes
from reprise_core.linux.processes import GONE, Process
from reprise_proto.errors import Again, Cause, RepriseError


def find_foreign_processes(job: Job) -> Iterator[RepriseError]:
    init, keeper, user = job.init, job.keeper, job.user
    roots = {container.root for container in job.journal.containers()}
    for pid in init.tree():
        try:
            own = [k for k in ALL_NAMESPACES if namespace(pid, k) != namespace(init.pid, k)]
            if own == ["user"] and _is_entering(pid):
                yield Again(f"{processes.describe(pid)} was entering its container.")
                continue
            if own and not (own == ["user"] and processes.root(pid) in roots):
                yield RepriseError(
                    f"{processes.describe(pid)} is in a container or sandbox (it has its own "
                    f"{', '.join(own)} namespaces).",
                    CONTAINER_CURE,
                )
                return  # The rest of its processes would say the same.
            if _has_other_rights(pid, user):
                yield RepriseError(
                    f"{processes.describe(pid)} has rights that its user lacks, or hides its "
                    "memory from its user.",
                    "Start setuid programs and key agents outside the job.",
                    Cause.PERMISSION_DENIED,
                )
        except GONE:
            continue
        except PermissionError:
            if Process.find(pid):
                yield RepriseError(f"{processes.describe(pid)} cannot be inspected by its user.")
    yield from find_steps(job)
    for pid in processes.children(keeper.pid) if keeper.alive() else ():
        if pid != init.pid and Process.find(pid) and init.alive():  # Or it has just ended.
            yield RepriseError(
                f"{processes.describe(pid)} belongs to the job but has left its process tree, and "
                "a checkpoint would lose it.",
                "End that process.",
            )


def _is_entering(pid: int) -> bool:
    """For that moment it has capabilities in its user namespace."""
    return processes.command(pid)[1][:2] == [b"reprise-enter", b"-R"]


def _has_other_rights(pid: int, user: User) -> bool:
    """Its memory would go into an image that the user can read, and its rights into a restore."""
    if user.uid == 0:
        return False
    for thread in processes.threads(pid):
        status = processes.status(thread)
        if "VmSize" not in status:  # It has ended, and has no memory.
            continue
        groups = {int(group) for group in status["Gid"] + status["Groups"]}
        if (
            set(status["Uid"]) != {str(user.uid)}
            or not groups <= {user.gid, *user.groups}
            or int(status["CapPrm"][0], 16)
        ):
            return True
        # The kernel gives these files to root when a process makes itself undumpable.
        if os.stat(f"/proc/{thread}/status").st_uid != user.uid:
            return "VmSize" in processes.status(thread)
    return False
