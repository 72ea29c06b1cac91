"""Making the files agree with a checkpoint. All is decided before anything is changed."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from reprise_agent.carried.authorship import remembered
from reprise_agent.carried.capture import STREAM
from reprise_agent.carried.changes import Changes
from reprise_agent.carried.verdict import Action, Found, Since, decide
from reprise_agent.carried.view import View, sample, shown
from reprise_agent.image.reader import Reader
from reprise_proto.errors import RepriseError
from reprise_proto.units import format_size
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles

_CLOCK_SLACK = 0.1
_MOST_NAMED = 10


@dataclass(frozen=True)
class LastRun:
    ran_on: bool
    """It may have written after this checkpoint."""
    ended_by: float
    written_by_others: set[bytes]
    had_company: Callable[[], bool] = lambda: False
    """Whether another of the user's jobs has run in the same folder since the checkpoint."""

    def since(self, path: bytes, mtime_ns: int) -> Since:
        later = bool(self.ended_by) and mtime_ns / 1e9 > self.ended_by + _CLOCK_SLACK
        return Since(self.ran_on, later or path in self.written_by_others)


def saved_files(reader: Reader) -> list[SavedFile]:
    return list(SavedFiles.FromString(reader.read_bytes(STREAM)).files)


class Rollback:
    def __init__(self, view: View, reader: Reader, last_run: LastRun) -> None:
        """Raises if a file contradicts the job's memory and cannot be put right."""
        self._view = view
        self._reader = reader
        self.files = saved_files(reader)
        self.notices: list[str] = []
        self._steps: list[tuple[SavedFile, Action, os.stat_result | None]] = []
        self._disposable: list[bytes] = []
        refusals = []
        looked = [(file, *self._look(file)) for file in self.files]
        changed = [file for file, _, found in looked if found is not Found.SAME]
        jobs = self._known_to_job(changed) if last_run.ran_on else set()
        crowded = bool(jobs) and last_run.had_company()
        for file, status, found in looked:
            since = last_run.since(file.path, status.st_mtime_ns if status else 0)
            if file.path in jobs:
                since = Since(since.job_ran_on, since.others_wrote or crowded, is_jobs=True)
            self._steps.append((file, action := decide(file, found, since), status))
            if action is Action.REFUSE:
                refusals.append(_contradiction(file, status))
        if refusals:
            raise RepriseError(
                "\n".join(["files that the job was using have changed:", *_few(refusals)]),
                "Put them back as they were. A checkpoint holds a copy only of small open files, "
                "and of those that --carry names.",
            )

    @property
    def private(self) -> list[SavedFile]:
        return [file for file, action, _ in self._steps if action is Action.COPY_PRIVATELY]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Taken back if the block fails."""
        with Changes(self._view) as changes:
            by_stream = {f.stream: f.path for f, action, _ in self._steps if action is Action.LEAVE}
            folders = []
            for file, action, status in self._steps:
                with _naming(file):
                    if action is Action.CREATE:
                        self._create(changes, file, by_stream)
                        folders += [file] if stat.S_ISDIR(file.mode) else []
                    else:
                        self._mend(changes, file, action, status)
            for folder in reversed(folders):
                changes.stamp(folder, folder.path)
            yield
        for beside in self._disposable:
            with contextlib.suppress(OSError):
                changes.discard(beside)
        self.notices = _few(self.notices)

    def content(self, file: SavedFile) -> Iterator[memoryview]:
        if file.stream:
            yield from self._reader.read(file.stream)

    def _look(self, file: SavedFile) -> tuple[os.stat_result | None, Found]:
        with _naming(file):
            status = self._view.status(file.path)
            return status, self._compare(file, status)

    def _known_to_job(self, files: list[SavedFile]) -> set[bytes]:
        names = remembered(self._reader, {f.relative_path for f in files if not f.in_script})
        return {file.path for file in files if file.in_script or file.relative_path in names}

    def _create(self, changes: Changes, file: SavedFile, by_stream: dict[str, bytes]) -> None:
        if file.stream and file.stream in by_stream:
            changes.link(by_stream[file.stream], file.path)
        else:
            changes.create(file, file.path, self.content(file))
            by_stream[file.stream] = file.path
        if not file.local:
            self.notices.append(f"{shown(file.path)} was gone, and is back as it was.")

    def _mend(
        self, changes: Changes, file: SavedFile, action: Action, status: os.stat_result | None
    ) -> None:
        name = shown(file.path)
        if status and action is Action.CUT:
            beside = changes.cut(file.path, file.size, status.st_size)
            size = format_size(status.st_size - file.size)
            self.notices.append(f"cut {size} of later writing off {name}, into {shown(beside)}.")
        elif status and action is Action.REWRITE:
            if stat.S_ISREG(file.mode) and stat.S_ISREG(status.st_mode):
                beside = changes.overwrite(file.path, self.content(file))
            else:
                beside = changes.move_aside(file.path)
                changes.create(file, file.path, self.content(file))
            if file.path.startswith(b"/dev/shm/sem."):  # A counter, and nobody's data.
                self._disposable.append(beside)
            else:
                self.notices.append(f"put {name} back as it was; it had become {shown(beside)}.")
        elif action is Action.WARN_SHARED:
            self.notices.append(f"others write to {name} too, so it was not cut: lines may repeat.")
        elif action is Action.WARN_CHANGED:
            self.notices.append(
                f"{name} has changed since the checkpoint, and was left as it is.\n"
                "If the job reads it, its results may be wrong. --carry makes a file go back."
            )

    def _compare(self, file: SavedFile, status: os.stat_result | None) -> Found:
        if status is None or file.role == SavedFile.ROLE_PRIVATE:
            return Found.MISSING
        if stat.S_IFMT(status.st_mode) != stat.S_IFMT(file.mode):
            # A folder may be a link to one on this node.
            return (
                Found.SAME
                if stat.S_ISDIR(file.mode) and stat.S_ISLNK(status.st_mode)
                else Found.CHANGED
            )
        if stat.S_ISLNK(file.mode):
            same = self._view.do(os.readlink, self._view.at(file.path)) == file.target
            return Found.SAME if same else Found.CHANGED
        if not stat.S_ISREG(file.mode):
            return Found.SAME
        if status.st_size < file.size or not self._begins_as_it_did(file, status):
            return Found.CHANGED
        return Found.SAME if status.st_size == file.size else Found.GROWN

    def _begins_as_it_did(self, file: SavedFile, status: os.stat_result) -> bool:
        untouched = (status.st_size, status.st_mtime_ns) == (file.size, file.mtime_ns)
        # Writing through a mapping need not change a file's times.
        at_random = file.in_use and file.role == SavedFile.ROLE_OWN and not file.at_end
        if untouched and not file.in_use:
            return True
        with self._view.opened(file.path) as fd:
            if sample(fd, file.size) != file.sample:
                return False
            if file.stream and (at_random or not untouched):
                return all(os.read(fd, len(chunk)) == chunk for chunk in self.content(file))
        return untouched or not at_random


@contextlib.contextmanager
def _naming(file: SavedFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RepriseError(
            f"cannot put back {shown(file.path)}: {error.strerror}.",
            "The job needs it at that path. Make its folder exist, and be yours to write in.",
        ) from None


def _contradiction(file: SavedFile, status: os.stat_result | None) -> str:
    if status is None:
        return f"{shown(file.path)} is missing."
    if status.st_size == file.size:
        return f"{shown(file.path)} was rewritten."
    return f"{shown(file.path)} had {file.size} bytes, and now has {status.st_size} others."


def _few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_NAMED
    return lines if more <= 0 else [*lines[:_MOST_NAMED], f"And likewise {more} more files."]
