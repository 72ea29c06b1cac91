"""The job's files, at a restore."""

import contextlib
import os
import stat
from collections.abc import Iterator

from reprise_agent.criu.images import REMAPS, Edited, Image
from reprise_agent.files import scratch, usage
from reprise_agent.files.carry import Folders
from reprise_agent.files.changes import Changes
from reprise_agent.files.places import lineage
from reprise_agent.files.rollback import LastRun, Rollback, saved_files
from reprise_agent.files.view import View, shown, view_of
from reprise_agent.image.reader import Reader
from reprise_agent.job import Job
from reprise_agent.linux import cgroups
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.criu_pb2 import File, Ghost, Remap
from reprise_proto.v1.process_pb2 import SavedFile


class RestoredFiles:
    """The files made to agree with a checkpoint, and CRIU's list made to agree with them.

    The job's private folder is in memory, so a deleted file goes there only if it must.
    """

    def __init__(
        self, job: Job, folders: Folders, reader: Reader, view: View, before: LastRun
    ) -> None:
        self._job = job
        self._reader = reader
        self._view = view
        self._private = bytes(folders.private_folder)
        self._saved = saved_files(reader)
        present = folders.scratch([]).own
        self.moved = view.moved = scratch.moves(view, self._saved.scratch_folders, present)
        self.rollback = Rollback(view, reader, self._saved, before)
        self._copies = {
            file.path: (file, b"%s/%d/%s" % (self._private, number, os.path.basename(file.path)))
            for number, file in enumerate(self.rollback.private)
        }
        self._named: dict[bytes, bytes] = {}

    @contextlib.contextmanager
    def nameless_files_named(self) -> Iterator[None]:
        """For as long as CRIU needs to open them."""
        changes = Changes(self._view, self._job.author)
        with contextlib.ExitStack() as stack:
            for path in [path for path in self._copies if usage.is_nameless(path)]:
                if folder := self._writable_folder(os.path.dirname(path)):
                    self._named[path] = draft = changes.new_draft(folder)
                    try:
                        self._copy(changes, self._copies.pop(path)[0], draft)
                    except OSError as error:
                        raise RepriseError(
                            f"cannot put a deleted file that the job had open back in "
                            f"{shown(folder)}: {error.strerror}.",
                            "Make room there.",
                        ) from None
                    stack.callback(changes.discard, draft)
            yield

    def edit(self, files: list[File], image: Edited) -> None:
        ghosts = self._move_ghosts(files, image)
        checked = {file.path for file in self._saved.files}
        state = self._reader.manifest.parts[0].process
        move = cgroups.Move(list(state.cgroup_folders), self._job.place.pid)
        renamed = self._named | {path: copy for path, (_, copy) in self._copies.items()}
        for entry in (file.regular for file in files if file.id not in ghosts):
            if entry.name in checked:  # It may rightly have grown, which CRIU would refuse.
                entry.ClearField("size")
                entry.ClearField("build_id")
            if name := renamed.get(entry.name) or move.counterpart(entry.name, self._view.status):
                entry.name = name
                entry.ClearField("mode")

    def furnish(self, keeper: Process) -> None:
        job = self._job
        with view_of(keeper.pid, job.user) as view, Changes(view, job.author) as changes:
            for file, path in self._copies.values():
                self._copy(changes, file, path)

    def _copy(self, changes: Changes, file: SavedFile, path: bytes) -> None:
        copy = SavedFile(mode=stat.S_IFREG | 0o700, mtime_ns=file.mtime_ns)
        changes.create(copy, path, self.rollback.content(file))

    def _writable_folder(self, former: bytes) -> bytes | None:
        """That one, or if it is gone the nearest above it."""
        nearest = next(filter(self._view.status, lineage(former)), None)
        return nearest if nearest and self._view.may_write(nearest) else None

    def _move_ghosts(self, files: list[File], image: Edited) -> set[int]:
        """CRIU makes a deleted file again where it was, which for an old library is root's."""
        if not self._reader.has(REMAPS):
            return set()
        remaps = Image.parse(self._reader.read_bytes(REMAPS), Remap).entries
        by_id = {file.id: file.regular for file in files}
        ghosts = [remap for remap in remaps if remap.kind == usage.GHOST]
        folders = {os.path.dirname(by_id[ghost.file].name) for ghost in ghosts}
        places = {folder: self._writable_folder(folder) or self._private for folder in folders}
        moved = {
            ghost.stand_in: places[folder]
            for ghost in ghosts
            if (folder := os.path.dirname(by_id[ghost.file].name)) != places[folder]
        }
        unique = os.urandom(4).hex().encode()
        for ghost in (ghost for ghost in ghosts if ghost.stand_in in moved):
            name = os.path.basename(by_id[ghost.file].name)[:200]
            by_id[ghost.file].name = b"%s/%s.%s%d" % (
                moved[ghost.stand_in],
                name,
                unique,
                ghost.file,
            )

        def make_own(ghost: Ghost) -> None:
            ghost.uid, ghost.gid = self._job.user.uid, self._reader.manifest.parts[0].process.gid

        image.edit_first("ghost-file-", Ghost, make_own)
        return {remap.file for remap in remaps}


@contextlib.contextmanager
def rolled_back(
    job: Job, folders: Folders, reader: Reader, before: LastRun
) -> Iterator[RestoredFiles]:
    with view_of(job.place.pid, job.user) as view:
        folders.prepare_restore(view, reader)
        restored_files = RestoredFiles(job, folders, reader, view, before)
        with restored_files.rollback.applied(job.author):
            yield restored_files
