"""Files that were written after a checkpoint, and of which it knows nothing.

The kernel does not record who wrote a file, and moving another program's result would do harm.
So only those that are surely the job's are set aside. The rest are named.
"""

import os
import stat
from collections.abc import Callable, Iterator

from reprise_agent.files.authorship import working_files
from reprise_agent.files.changes import is_beside
from reprise_agent.files.places import Places, rotated_from
from reprise_agent.files.view import View
from reprise_proto.v1.process_pb2 import SavedFiles


class Newcomers:
    def __init__(
        self, view: View, saved: SavedFiles, may_be_jobs: Callable[[bytes, os.stat_result], bool]
    ) -> None:
        self._view = view
        self._saved = saved
        self._may_be_jobs = may_be_jobs
        self._known = {view.at(file.path) for file in saved.files}
        self._places = Places(frozenset(saved.own_folders), frozenset(), tuple(saved.excluded))

    def in_own_folders(self) -> Iterator[bytes]:
        """A new folder stands for all that is in it."""
        roots = sorted(self._places.own)
        pending = [(root, status) for root in roots if (status := self._view.status(root))]
        for path, status in pending:
            if self._view.at(path) in self._known:
                pending += self._view.entries(path) if stat.S_ISDIR(status.st_mode) else []
            elif self._is_new(path, status) and not stat.S_ISSOCK(status.st_mode):
                yield path

    def rotations(self, logs: set[bytes]) -> Iterator[bytes]:
        """Of logs that the job had open. An older one counts only if the checkpoint holds it."""
        held = {(file.size, file.mtime_ns) for file in self._saved.files if file.stream}
        for folder in sorted({os.path.dirname(log) for log in logs}):
            for path, status in self._view.entries(folder):
                skew, taken = self._view.skew(path, status.st_dev), self._saved.taken_ns
                later = taken and skew.may_be_after(status.st_mtime_ns, taken)
                ours = later or (status.st_size, status.st_mtime_ns) in held
                if ours and rotated_from(path) in logs and self._is_new(path, status):
                    yield path

    def in_working_folders(self) -> Iterator[bytes]:
        folders, since = set(self._saved.working_folders), self._saved.taken_ns
        for path, status, _ in working_files(self._view, self._places, folders, since, set()):
            if self._is_new(path, status):
                yield path

    def _is_new(self, path: bytes, status: os.stat_result) -> bool:
        known = self._view.at(path) in self._known or self._places.is_excluded(path)
        return not known and not is_beside(path) and self._may_be_jobs(path, status)
