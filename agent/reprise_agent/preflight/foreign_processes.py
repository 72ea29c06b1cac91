"""Processes that must not be dumped, or would be lost. Rights depend on this check."""

import os
from collections.abc import Iterator

from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import ALL_NAMESPACES, CONTAINER_CURE, namespace
from reprise_core.linux import processes
from reprise_core.linux.processes import GONE, Process
from reprise_proto.errors import Cause, RepriseError


def find_foreign_processes(init: Process, keeper: Process, user: User) -> Iterator[RepriseError]:
    for pid in init.tree():
        try:
            if own := [k for k in ALL_NAMESPACES if namespace(pid, k) != namespace(init.pid, k)]:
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
    for pid in processes.children(keeper.pid) if keeper.alive() else ():
        if pid != init.pid and Process.find(pid) and init.alive():  # Or it has just ended.
            yield RepriseError(
                f"{processes.describe(pid)} belongs to the job but has left its process tree, and "
                "a checkpoint would lose it.",
                "End that process.",
            )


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
