"""Making the files agree with a checkpoint. All is decided before anything is changed."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from reprise_agent.files.authorship import remembered
from reprise_agent.files.capture import STREAM
from reprise_agent.files.changes import Changes
from reprise_agent.files.newcomers import Newcomers
from reprise_agent.files.places import inside, rotated_from
from reprise_agent.files.verdict import Action, Found, Since, decide
from reprise_agent.files.view import View, sample, shown
from reprise_agent.image.reader import Reader
from reprise_proto.errors import RepriseError
from reprise_proto.units import format_size
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles

_MOST_NAMED = 10


class OtherJobs(Protocol):
    """The user's other work since the checkpoint. Asking can be slow."""

    def shares_folder(self) -> bool: ...
    def writes(self, path: bytes) -> bool: ...


@dataclass(frozen=True)
class LastRun:
    ran_on: bool
    """It may have written after this checkpoint."""
    ended_by: float = 0
    """By this node's clock."""
    other_jobs: OtherJobs | None = None

    def others_wrote(self, view: View, path: bytes, mtime_ns: int) -> bool:
        status, ended_ns = view.status(path) if self.ended_by else None, int(1e9 * self.ended_by)
        if status and view.skew(path, status.st_dev).is_after(mtime_ns, ended_ns):
            return True
        return bool(self.other_jobs and self.other_jobs.writes(path))


def saved_files(reader: Reader) -> SavedFiles:
    return SavedFiles.FromString(reader.read_bytes(STREAM))


class Rollback:
    def __init__(self, view: View, reader: Reader, saved: SavedFiles, last_run: LastRun) -> None:
        """Raises if a file contradicts the job's memory and cannot be put right."""
        self._view = view
        self._reader = reader
        self._last_run = last_run
        self.notices: list[str] = []
        self._disposable: list[bytes] = []
        by_place: dict[bytes, SavedFile] = {}
        for file in saved.files:  # A scratch folder that has moved has two paths.
            by_place.setdefault(view.at(file.path), file)
        looked = [(file, *self._look(file)) for file in by_place.values()]
        changed = [file for file, _, found in looked if found is not Found.SAME]
        logs = {f.path for f, _, found in looked if f.at_end and found is Found.CHANGED}
        jobs = self._known_to_job(changed, logs) if last_run.ran_on else set()
        self._steps = [
            (file, decide(file, found, self._since(file, status, found, file.path in jobs)), status)
            for file, status, found in looked
        ]
        refusals = [_contradiction(f, s) for f, action, s in self._steps if action is Action.REFUSE]
        if refusals:
            raise RepriseError(
                "\n".join(["files that the job was using have changed:", *_few(refusals)]),
                "Put them back as they were. A checkpoint holds a copy only of small open files, "
                "and of those that --carry names.",
            )
        self._unwanted: list[bytes] = []
        if last_run.ran_on:
            self._meet_newcomers(saved, logs)

    @property
    def private(self) -> list[SavedFile]:
        return [file for file, action, _ in self._steps if action is Action.COPY_PRIVATELY]

    @contextlib.contextmanager
    def applied(self, author: str) -> Iterator[None]:
        """Taken back if the block fails."""
        with Changes(self._view, author) as changes:
            by_stream = {f.stream: f.path for f, action, _ in self._steps if action is Action.LEAVE}
            folders = []
            for path in self._unwanted:
                with _naming(path):
                    beside = changes.move_aside(path)
                self.notices.append(
                    f"{shown(path)} is newer than the checkpoint; it is now {shown(beside)}."
                )
            for file, action, status in self._steps:
                with _naming(file.path):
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
        with _naming(file.path):
            status = self._view.status(file.path)
            return status, self._compare(file, status)

    def _known_to_job(self, files: list[SavedFile], replaced_logs: set[bytes]) -> set[bytes]:
        sure = {f.path for f in files if f.in_script or rotated_from(f.path) in replaced_logs}
        closed = [file for file in files if not file.in_use and file.path not in sure]
        names = remembered(self._reader, {file.relative_path for file in closed})
        return sure | {file.path for file in closed if file.relative_path in names}

    def _since(
        self, file: SavedFile, status: os.stat_result | None, found: Found, is_jobs: bool
    ) -> Since:
        last_run, others = self._last_run, False
        if found is not Found.SAME and (file.appending or is_jobs):
            mtime_ns = status.st_mtime_ns if status else 0
            others = last_run.others_wrote(self._view, file.path, mtime_ns)
        if is_jobs and not file.rotated and last_run.other_jobs:
            others = others or last_run.other_jobs.shares_folder()
        return Since(last_run.ran_on, others, is_jobs)

    def _meet_newcomers(self, saved: SavedFiles, replaced_logs: set[bytes]) -> None:
        def may_be_jobs(path: bytes, status: os.stat_result) -> bool:
            return not self._last_run.others_wrote(self._view, path, status.st_mtime_ns)

        new = Newcomers(self._view, saved, may_be_jobs)
        unwanted = (*new.in_own_folders(), *new.rotations(replaced_logs))
        self._unwanted = list({self._view.at(path): path for path in unwanted}.values())
        if left := [shown(p) for p in new.in_working_folders() if not inside(p, self._unwanted)]:
            self.notices.append(
                "\n".join(
                    [
                        "these were written after the checkpoint, and were left as they are:",
                        *_few(left),
                        "If the job wrote them, it will meet them and their folders again. "
                        "--carry makes a folder go back.",
                    ]
                )
            )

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
        elif action is Action.WARN_GROWN:
            self.notices.append(f"{name} has grown. If the job appends to it, lines will repeat.")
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
def _naming(path: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RepriseError(
            f"cannot put back {shown(path)}: {error.strerror}.",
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
