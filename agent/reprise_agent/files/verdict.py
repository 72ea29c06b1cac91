"""What to do about one file, given how it was and how it is. A pure decision."""

import enum
import stat
from dataclasses import dataclass

from reprise_agent.files.capture import LARGEST_OPEN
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
    REFUSE = enum.auto()


@dataclass(frozen=True)
class Since:
    """What is known of the time since the checkpoint, once the job's undo log has been undone."""

    unlogged: bool
    """The job may have changed this file since, and no log tells how."""
    is_newer: bool
    """Than the checkpoint's."""
    is_empty: bool = False
    accepts: bool = False
    """Its user wants to go on whatever has changed."""


def decide(file: SavedFile, found: Found, since: Since) -> Action:
    held = bool(file.stream) or not stat.S_ISREG(file.mode)
    if file.role == SavedFile.ROLE_PRIVATE:
        return Action.COPY_PRIVATELY
    if found is Found.SAME:
        return Action.LEAVE
    if found is Found.MISSING and file.local:
        return Action.CREATE
    if file.role == SavedFile.ROLE_NEARBY:
        action = _for_nearby(file, since)
    elif file.role == SavedFile.ROLE_READ:
        action = _for_read(file, found)
    else:
        action = _for_own(file, found, since, held)
    if action is not Action.REFUSE or not since.accepts:
        return action
    if file.in_use and found is Found.MISSING:
        return action  # CRIU must open it.
    return Action.REWRITE if file.role == SavedFile.ROLE_OWN and held else Action.LEAVE


def _for_read(file: SavedFile, found: Found) -> Action:
    if found is Found.GROWN:  # Without a copy, only samples say that its beginning is the same.
        return Action.LEAVE if file.stream or file.size <= LARGEST_OPEN else Action.REFUSE
    return Action.COPY_PRIVATELY if file.stream else Action.REFUSE


def _for_nearby(file: SavedFile, since: Since) -> Action:
    """Only format 1 lists any that is not local: one that was changed in the job's folder."""
    if file.local and file.stream and not since.is_newer:
        return Action.REWRITE
    return Action.REFUSE if since.unlogged and not file.local else Action.LEAVE


def _for_own(file: SavedFile, found: Found, since: Since, held: bool) -> Action:
    if found is Found.MISSING:
        return Action.CREATE if held else Action.REFUSE
    if file.appending and found is Found.GROWN:
        return Action.CUT if since.unlogged and not file.shared else Action.LEAVE
    alone = file.local and not file.in_shared_scratch
    if since.unlogged or alone or since.is_empty or not since.is_newer:
        if found is Found.GROWN and (file.at_end or held):
            return Action.CUT
        return Action.REWRITE if held else Action.REFUSE
    # Somebody else has written to it. In a log that is their business.
    is_log = file.appending or (found is Found.GROWN and not file.in_use)
    return Action.LEAVE if is_log else Action.REFUSE
