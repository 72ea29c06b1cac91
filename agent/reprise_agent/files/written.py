"""Syncing the files that a job has written, before anything counts them as written.

A node that loses power would take them along. And a file server tells of a full quota only now,
and only once, so a failure is remembered for the rest of the run.
"""

import contextlib
import errno
import heapq
import os
import stat
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from reprise_agent.files.places import Places
from reprise_agent.files.usage import is_nameless
from reprise_agent.files.view import View, shown, view_of
from reprise_agent.job import Job
from reprise_agent.journal import Journal
from reprise_agent.linux import namespaces
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.process_pb2 import OutputFile, SavedFile
from reprise_proto.v1.worker_pb2 import FailedSync

_SEARCH_SECONDS = 1.0
"""The job is frozen meanwhile, and a folder on a parallel file system can be vast."""
_FLUSHERS = 16
"""A file system commits at once all the syncs that wait together."""
_NO_LOSS = (errno.EINVAL, errno.EROFS, errno.EOPNOTSUPP, errno.ENOSYS, errno.ESTALE)
"""It cannot be synced, or another node has deleted it."""


class Written:
    def __init__(self, view: View, journal: Journal, files: Iterable[SavedFile] = ()) -> None:
        self._view = view
        self._journal = journal
        self._files = list(files)

    def add(self, files: Iterable[SavedFile], outputs: Iterable[OutputFile]) -> None:
        self._files += [*files, *(SavedFile(path=file.path, in_use=True) for file in outputs)]

    def flush(self) -> None:
        """Raises if any file of this run lacks what was written to it."""
        with ThreadPoolExecutor(_FLUSHERS) as flushers:
            failed = list(filter(None, flushers.map(self._sync, self._files)))
        failed += filter(self._stands, self._journal.failed_syncs())
        if failed:
            self._journal.save_failed_syncs(failed)
            raise RepriseError(
                f"{shown(failed[0].path)} lacks some of what the job wrote to it: "
                f"{os.strerror(failed[0].errno)}.",
                "Make room, or have its file system checked. Then run the job again: it goes "
                "back to its last checkpoint, if it has one.",
                Cause.DATA_LOSS,
            )

    def _sync(self, file: SavedFile) -> FailedSync | None:
        with contextlib.suppress(OSError), self._view.opened(file.path) as fd:  # It may be gone.
            try:
                os.fsync(fd)
            except OSError as error:
                if error.errno not in _NO_LOSS:
                    status = self._view.do(os.fstat, fd)
                    return FailedSync(
                        path=file.path,
                        errno=error.errno or errno.EIO,
                        inode=status.st_ino,
                        mtime_ns=None if file.in_use else status.st_mtime_ns,
                    )
        return None

    def _stands(self, failed: FailedSync) -> bool:
        """A job that had closed the file was told so then, and may have written it again."""
        if is_nameless(failed.path):  # No path tells whether the job still has it.
            return True
        status = self._view.status(failed.path)
        if status is None or status.st_ino != failed.inode:
            return False
        return not failed.HasField("mtime_ns") or status.st_mtime_ns == failed.mtime_ns


def recently_written(
    view: View, places: Places, folders: set[bytes], since_ns: int, seconds: float = _SEARCH_SECONDS
) -> Iterator[bytes]:
    """The user's files under those folders. The newest folders are searched first."""
    deadline, seen = time.monotonic() + seconds, set(folders)
    pending = [(-time.time_ns(), folder, True) for folder in sorted(folders - {b"/"})]
    while pending and time.monotonic() < deadline:
        _, folder, is_top = heapq.heappop(pending)
        for path, status in view.entries(folder, deadline):
            if status.st_uid != view.user.uid or path in seen or places.is_excluded(path):
                continue
            fresh = view.changed_since(path, status, since_ns)
            if stat.S_ISDIR(status.st_mode) and (fresh or is_top):
                heapq.heappush(pending, (-status.st_mtime_ns, path, False))
            elif stat.S_ISREG(status.st_mode) and fresh:
                yield path


@contextlib.contextmanager
def written_by(job: Job) -> Iterator[Written]:
    """Holds on to the job's mounts, since it may end before its checkpoint is committed."""
    with open(namespaces.opened(job.init.pid, "mnt")), view_of(job.init.pid, job.user) as view:
        yield Written(view, job.journal)
