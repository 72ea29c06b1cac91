"""The job's files, at a restore."""

import contextlib
import os
import shlex
import stat
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from reprise_agent.criu.images import REMAPS, Edited, Image
from reprise_agent.files import containers, outputs, scratch, transcripts, usage
from reprise_agent.files.changes import Changes
from reprise_agent.files.copies import pieces, saved_files
from reprise_agent.files.folders import Folders
from reprise_agent.files.last_run import LastRun
from reprise_agent.files.places import inside
from reprise_agent.files.rollback import Rollback, naming
from reprise_agent.files.undo.recording import begin, hearing, new_stretch
from reprise_agent.files.undo.stretches import Stretches
from reprise_agent.files.undo.table import table_of
from reprise_agent.files.undo.undoing import Undoing
from reprise_agent.files.undone import Undone
from reprise_agent.files.view import View, few, lineage, shown, view_of
from reprise_agent.image.reader import Reader
from reprise_agent.job import Job
from reprise_agent.linux import cgroups
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.apptainer_pb2 import JobContainers
from reprise_proto.v1.criu_pb2 import File, Ghost, Remap
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles


class RestoredFiles:
    """The files made to agree with a checkpoint, and CRIU's list made to agree with them.

    The job's private folder is in memory, so a deleted file goes there only if it must.
    """

    def __init__(
        self, job: Job, folders: Folders, reader: Reader, view: View, stretches: Stretches
    ) -> None:
        self._job = job
        self._folders = folders
        self._reader = reader
        self._view = view
        self._stretches = stretches
        self._private = bytes(folders.private_folder)
        self._saved = saved_files(reader)
        stream = reader.read_bytes(containers.STREAM) if reader.has(containers.STREAM) else b""
        self.containers = JobContainers.FromString(stream)
        self._contained = _taken_out(self._saved, [c.root for c in self.containers.containers])
        present = folders.scratch([]).own
        self.moved = view.moved = scratch.moves(view, self._saved.scratch_folders, present)
        self._undone = Undone(view, partial(stretches.folder_for, view), stretches.register_undone)
        self._undoing = Undoing(job, view, stretches, self._undone, reader.manifest.sequence)
        self._copies: dict[bytes, tuple[SavedFile, bytes]] = {}
        self._named: dict[bytes, bytes] = {}
        self._notices: list[str] = []
        self._refilled: set[bytes] = set()
        self.transcribed: list[int] = []
        self._logged = reader.manifest.parts[0].process.logged

    @contextlib.contextmanager
    def rolled_back(self, before: LastRun) -> Iterator[None]:
        """First by the undo log, and then by the image. Taken back if the block fails."""
        job, view, undoing = self._job, self._view, self._undoing
        is_drill = self._stretches.read_only  # The live job has gone on since its log was read.
        with contextlib.ExitStack() as stack:
            stack.push(lambda error, *_: self._undone.discard() if error else None)
            with naming(b"the job's files"):
                undoing.finish_earlier()
                self._before = before = undoing.bounded(before)
                # One that was copied from another job's has no log until it has run.
                self._logged &= self._reader.manifest.reason != "from" or undoing.has_log
                if self._logged:
                    stack.enter_context(undoing.applied(self._saved, before))
            logged = self._logged and not is_drill
            accepts = job.run.request.process.accept_changed_files
            rollback = Rollback(
                view, self._reader, self._saved, before, logged=logged, accepts=accepts
            )
            rollback.apply(stack.enter_context(self._changes(view)))
            self._copies = {
                file.path: (file, b"%s/%d/%s" % (self._private, n, os.path.basename(file.path)))
                for n, file in enumerate(rollback.private)
            }
            self._notices = [*undoing.notices, *rollback.notices]
            yield

    @contextlib.contextmanager
    def logging(self, init: Process) -> Iterator[None]:
        """Entered while CRIU holds the job. From then on what the log has undone stays so."""
        job, stretches, view = self._job, self._stretches, self._view
        with table_of(init, job.user) as table:
            if table:
                table.reset()
            if not stretches.read_only:
                self._undoing.commit()
            if stretches.read_only or not table:
                yield
                return
            places = self._folders.places(view, pids := init.tree(), None)
            places = replace(places, unlogged=(*places.unlogged, *self.moved))
            sequence, left_behind = self._undoing.sequence, self._undoing.left_behind
            begin(
                table, stretches, new_stretch(view, stretches, sequence, left_behind), places, pids
            )
            with hearing(job, table, stretches, self._notices):
                yield

    def put_back_output(self) -> None:
        """Before the job runs, since it may write to those files itself."""
        job, reader = self._job, self._reader
        self._refilled = outputs.refill(job, reader)
        self.transcribed = transcripts.put_back(job, reader)

    def cut_repeated_output(self) -> None:
        """Last, since a second try would cut again."""
        job, changes = self._job, self._changes(self._view)
        outputs.cut_repeats(job, self._reader, self._before, changes, self._logged, self._refilled)

    def notices(self) -> list[str]:
        """For the user."""
        kept, said = self._undone.kept, list(self._notices)
        if changed := [shown(path) for path in dict.fromkeys([*kept, *self._undoing.returned])]:
            verb = shlex.join(["reprise", "undone", self._job.name])
            hint = [f"`{verb}` lists what was taken out."] if kept else []
            said.append("\n".join(["undid later changes to:", *few(changed), *hint]))
        if self._before.ran_on and not self._logged and self._reader.manifest.reason != "from":
            said.append("this job began without an undo log, so only its open files went back.")
        return said

    def _changes(self, view: View) -> Changes:
        return Changes(view, self._job.author, self._undone)

    @contextlib.contextmanager
    def nameless_files_named(self) -> Iterator[None]:
        """For as long as CRIU needs to open them."""
        changes = self._changes(self._view)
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
        state = self._reader.manifest.parts[0].process
        checked = {file.path for file in self._saved.files} | {file.path for file in state.outputs}
        move = cgroups.Move(list(state.cgroup_folders), self._job.place.pid)
        renamed = self._named | {path: copy for path, (_, copy) in self._copies.items()}
        for entry in (file.regular for file in files if file.id not in ghosts):
            if entry.name in checked:  # It may rightly have grown, which CRIU would refuse.
                entry.ClearField("size")
                entry.ClearField("build_id")
            if name := renamed.get(entry.name) or move.counterpart(entry.name, self._view.status):
                entry.name = name
                entry.ClearField("mode")

    def make_folders(self, folders: Iterable[bytes]) -> None:
        """If it can. CRIU tells what it misses."""
        for folder in folders:
            with contextlib.suppress(OSError):
                self._view.make_folders(folder)

    def furnish(self, keeper: Process) -> None:
        job = self._job
        with view_of(keeper.pid, job.user) as view, self._changes(view) as changes:
            for file, path in self._copies.values():
                self._copy(changes, file, path)
            for file in self._contained:  # The containers are new, and their scratch is empty.
                if not view.status(file.path):
                    with naming(file.path):
                        changes.create(file, file.path, pieces(self._reader, file))
                        changes.stamp(file, file.path)

    def _copy(self, changes: Changes, file: SavedFile, path: bytes) -> None:
        copy = SavedFile(mode=stat.S_IFREG | 0o700, mtime_ns=file.mtime_ns, size=file.size)
        changes.create(copy, path, pieces(self._reader, file))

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


def _taken_out(saved: SavedFiles, roots: list[bytes]) -> list[SavedFile]:
    """What is in containers, which are made only under the keeper."""
    files = list(saved.files)
    contained = [f for f in files if inside(f.path, roots) and f.role != SavedFile.ROLE_PRIVATE]
    if contained:
        paths = {file.path for file in contained}
        del saved.files[:]
        saved.files.extend(file for file in files if file.path not in paths)
        saved.own_folders[:] = [top for top in saved.own_folders if not inside(top, roots)]
    return contained


@contextlib.contextmanager
def rolled_back(
    job: Job, folders: Folders, reader: Reader, stretches: Stretches, before: LastRun
) -> Iterator[RestoredFiles]:
    with view_of(job.place.pid, job.user, arriving=True) as view:
        folders.prepare_restore(view, reader)
        files = RestoredFiles(job, folders, reader, view, stretches)
        with files.rolled_back(before):
            yield files
