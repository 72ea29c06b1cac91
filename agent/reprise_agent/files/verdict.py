"""What to do about one file, given how it was and how it is. A pure decision."""

import enum
import stat
from dataclasses import dataclass

from reprise_proto.v1.process_pb2 import SavedFile


class Found(enum.Enum):
    SAME = enum.auto()
    GROWN = enum.auto()
    """All that it held is still at its beginning."""
    CHANGED = enum.auto()
    MISSING = enum.auto()


class Action(enum.Enum):
    LEAVE = enum.auto()
    CREATE = enum.auto()
    CUT = enum.auto()
    REWRITE = enum.auto()
    COPY_PRIVATELY = enum.auto()
    WARN_SHARED = enum.auto()
    WARN_GROWN = enum.auto()
    WARN_CHANGED = enum.auto()
    REFUSE = enum.auto()


@dataclass(frozen=True)
class Since:
    """What is known of the time since the checkpoint."""

    job_ran_on: bool
    others_wrote: bool
    is_jobs: bool = False
    """Said of a file that it does not have open for writing: there is good reason to think so."""


def decide(file: SavedFile, found: Found, since: Since) -> Action:
    held = bool(file.stream) or not stat.S_ISREG(file.mode)
    if file.role == SavedFile.ROLE_PRIVATE:
        return Action.COPY_PRIVATELY
    if found is Found.SAME:
        return Action.LEAVE
    if found is Found.MISSING and file.local:
        return Action.CREATE
    if file.role == SavedFile.ROLE_NEARBY:
        return _for_nearby(file, found, since)
    if file.role == SavedFile.ROLE_READ:
        return _for_read(file, found, since)
    return _for_own(file, found, since, held)


def _for_read(file: SavedFile, found: Found, since: Since) -> Action:
    if found is not Found.GROWN:
        return Action.COPY_PRIVATELY if file.stream else Action.REFUSE
    if not (since.job_ran_on and file.relative_path):
        return Action.LEAVE
    return Action.CUT if since.is_jobs and not since.others_wrote else Action.WARN_GROWN


def _for_nearby(file: SavedFile, found: Found, since: Since) -> Action:
    if not since.job_ran_on or not (file.local or since.is_jobs):
        return Action.LEAVE
    if since.is_jobs and not since.others_wrote:
        if found is Found.GROWN:
            return Action.CUT
        if file.rotated and file.stream:
            return Action.CREATE if found is Found.MISSING else Action.REWRITE
    return Action.WARN_CHANGED


def _for_own(file: SavedFile, found: Found, since: Since, held: bool) -> Action:
    shared = file.appending and (file.shared or since.others_wrote)
    if found is Found.GROWN and (file.at_end or held):
        if file.appending and not since.job_ran_on:
            return Action.LEAVE
        return Action.WARN_SHARED if shared else Action.CUT
    if not held:
        return Action.REFUSE
    if found is Found.MISSING:
        return Action.CREATE
    return Action.WARN_CHANGED if file.appending and file.shared else Action.REWRITE
