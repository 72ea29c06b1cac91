"""What a file system's errors mean to someone who only named a store."""

import errno
import shlex

from reprise_proto.errors import Cause, RepriseError

_ELSEWHERE = "or name another directory with --store."
MAKE_ROOM = (
    f"Free some space (`reprise ls` and `reprise rm` show and drop checkpoints), {_ELSEWHERE}"
)
_DENIED = (
    "user {uid} has no permission",
    f"Give that user access (a store that users share has mode 1777), {_ELSEWHERE}",
    Cause.PERMISSION_DENIED,
)
_NO_FOLDER = (
    "a file or a link stands where a directory must be",
    f"Move it away, {_ELSEWHERE}",
    Cause.FAILED_PRECONDITION,
)
_MEANINGS = {
    errno.ENOSPC: ("it is full", MAKE_ROOM, Cause.RESOURCE_EXHAUSTED),
    errno.EDQUOT: ("the quota of user {uid} is used up", MAKE_ROOM, Cause.RESOURCE_EXHAUSTED),
    errno.EFBIG: (
        "a limit on file size is in the way",
        f"Raise `ulimit -f`, {_ELSEWHERE}",
        Cause.RESOURCE_EXHAUSTED,
    ),
    errno.EROFS: ("it is read-only", f"Mount it writable, {_ELSEWHERE}", Cause.PERMISSION_DENIED),
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.ENOTDIR: _NO_FOLDER,
    errno.ELOOP: _NO_FOLDER,
}
_OTHER = ("its file system failed", f"Check that file system, {_ELSEWHERE}", Cause.UNAVAILABLE)


def shared_folder_cure(location: str) -> str:
    return (
        f"Run `install -d -m 1777 {shlex.quote(location)}`. If its file server squashes root, run "
        "that on the server, with the path that the folder has there."
    )


def explain(error: OSError, action: str, location: str, key: str, uid: int) -> RepriseError:
    reason, cure, cause = _MEANINGS.get(error.errno or 0, _OTHER)
    return RepriseError(
        f"cannot {action} {key or 'the users'} in the store {location}: "
        f"{reason.format(uid=uid)} ({error.strerror or error}).",
        cure,
        cause,
    )
