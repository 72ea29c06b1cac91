"""Whether a directory store has room for a checkpoint."""

import os
from contextlib import suppress
from pathlib import Path

from reprise_agent.linux.credentials import User, acting_as
from reprise_agent.store.background import Background
from reprise_agent.store.failures import MAKE_ROOM
from reprise_core.addresses import is_bucket
from reprise_core.linux import syscalls
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_size

_PATIENCE_SECONDS = 5


def lack_of_room(location: str, user: User, needed: int) -> RepriseError | None:
    """None also if the file system does not tell. Sharing may yet make it fit: warn, not refuse."""
    if is_bucket(location):
        return None
    asking = Background(lambda: _limits(location, user))
    for left, limit in sorted(asking.result() if asking.wait(_PATIENCE_SECONDS) else []):
        if left < needed:
            return RepriseError(
                f"{limit} leaves {format_size(left)} in the store {location}, and a checkpoint "
                f"can take {format_size(needed)}.",
                MAKE_ROOM,
                Cause.RESOURCE_EXHAUSTED,
            )
    return None


def _limits(location: str, user: User) -> list[tuple[int, str]]:
    for folder in (Path(location), *Path(location).parents):
        with suppress(OSError), acting_as(user):
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            break
    else:
        return []
    limits = []
    with suppress(OSError):
        disk = os.fstatvfs(descriptor)
        if disk.f_blocks:
            limits.append((disk.f_bavail * disk.f_frsize, "its file system"))
        if (quota := syscalls.quota_left(descriptor, user.uid)) is not None:
            limits.append((quota, f"the quota of user {user.uid}"))
    os.close(descriptor)
    return limits
