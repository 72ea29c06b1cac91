"""The job's files, at a checkpoint and at a restore."""

import contextlib
import glob
import os
import stat
import time
from collections.abc import Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reprise_agent import xdg
from reprise_agent.carried import capture, scratch, usage
from reprise_agent.carried.changes import Changes
from reprise_agent.carried.neighbours import Neighbours
from reprise_agent.carried.places import (
    SHARED,
    Places,
    closed_files,
    inside,
    is_system,
    scratch_folders,
)
from reprise_agent.carried.rollback import LastRun, Rollback, saved_files
from reprise_agent.carried.view import View, view_of
from reprise_agent.criu.images import REMAPS, Edited, Image
from reprise_agent.image.reader import Reader
from reprise_agent.image.writer import Writer
from reprise_agent.linux import maps, namespaces, processes
from reprise_agent.linux.processes import Process
from reprise_agent.pods.names import PRIVATE_FOLDER
from reprise_agent.store.location import looks_local
from reprise_agent.worker import container
from reprise_agent.worker.journal import process_of, user_of
from reprise_agent.worker.task import Task
from reprise_proto.errors import RepriseError
from reprise_proto.v1.criu_pb2 import File, Ghost, Remap
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.process_pb2 import SavedFile
from reprise_proto.v1.worker_pb2 import Run

DUMP_ARGUMENTS = ("--file-locks", "--link-remap", "--ghost-limit=1024G")
RESTORE_ARGUMENTS = ("--file-locks", "--skip-file-rwx-check")
_COARSE_CLOCK = 0.05
_FLUSHERS = 16
"""A file system commits at once all the syncs that wait together."""


def private_folder(task: Task) -> Path:
    """Empty, except in a restored job's mount namespace."""
    return Path(PRIVATE_FOLDER) if task.user.contained else task.toolkit.folder.with_name("private")


def carry(
    task: Task,
    writer: Writer,
    part: Part,
    files: list[File],
    images: MutableMapping[str, bytes],
    neighbours: Neighbours,
) -> list[bytes]:
    """Returns the files that the job has written and that a restore expects to find in place."""
    pids, outputs = task.init.tree(), {output.path for output in part.process.outputs}
    own, shared = _scratch(task.run, pids)
    remaps = Image.parse(images.get(REMAPS, b""), Remap)
    with (
        view_of(task.init.pid, task.user) as view,
        usage.links_resolved(view, files, remaps.entries) as nameless,
    ):
        uses = usage.find_uses(view, pids, files, remaps.entries, nameless)
        since_ns, earlier = _began_ns(task.run), _earlier(task)
        if task.user.contained:
            places = container.places(task.run, view, since_ns, earlier)
        else:
            places = _places(task.run, task.order.key_file, own, shared, outputs)
        scene = capture.Scene(
            view=view,
            places=places,
            scratch=own,
            uses={path: use for path, use in uses.items() if path not in outputs},
            neighbours=neighbours,
            commands=_commands(task, pids[1:]),
            since_ns=since_ns,
            earlier=earlier,
            init_program=os.readlink(b"/proc/%d/exe" % task.init.pid),
            private=bytes(private_folder(task)),
        )
        saved = capture.capture(scene, writer)
    if REMAPS in images:
        images[REMAPS] = bytes(remaps)
    held = {file.path for file in saved.files if file.stream}
    left_behind = [file for file in part.fingerprint.mapped_files if file.path not in held]
    del part.fingerprint.mapped_files[:]
    part.fingerprint.mapped_files.extend(left_behind)
    in_place = (file for file in saved.files if not file.local and (file.shared or not file.stream))
    written = (f for f in in_place if f.role == SavedFile.ROLE_OWN or f.ctime_ns >= since_ns)
    return [*outputs, *(file.path for file in written if stat.S_ISREG(file.mode))]


class Written:
    """A node that loses power would take with it what the checkpoint counts as written."""

    def __init__(self, view: View) -> None:
        self.paths: list[bytes] = []
        self._view = view

    def flush(self) -> None:
        with ThreadPoolExecutor(_FLUSHERS) as flushers:
            list(flushers.map(self._sync, self.paths))

    def _sync(self, path: bytes) -> None:
        with contextlib.suppress(OSError), self._view.opened(path) as fd:  # It may be gone.
            os.fsync(fd)


@contextlib.contextmanager
def written_by(task: Task) -> Iterator[Written]:
    """Holds on to the job's mounts, since it may end before its checkpoint is committed."""
    with open(namespaces.opened(task.init.pid, "mnt")), view_of(task.init.pid, task.user) as view:
        yield Written(view)


def foreseen_bytes(run: Run, key_file: str) -> int:
    """Roughly what `carry` will copy, found while the job runs: local files and libraries."""
    init = process_of(run.init)
    pids = init.tree()
    with view_of(init.pid, user_of(run)) as view:
        if view.user.contained:
            places, mapped = container.places(run, view, _began_ns(run), ()), set()
        else:
            own, shared = _scratch(run, pids)
            places = _places(run, key_file, own, shared, set())
            mapped = {region.path for region in maps.regions_of_all(pids)}
        found = [status for _, status in closed_files(view, places, _began_ns(run), set(), set())]
        found += filter(None, map(view.status, filter(is_system, mapped)))
    sizes = {(s.st_dev, s.st_ino): min(s.st_size, 512 * s.st_blocks) for s in found}
    return sum(sizes.values())


class Homecoming:
    """The files made to agree with a checkpoint, and CRIU's list made to agree with them."""

    def __init__(self, task: Task, reader: Reader, view: View, before: LastRun) -> None:
        self._task = task
        self._reader = reader
        self._view = view
        self._private = bytes(private_folder(task))
        self._saved = saved_files(reader)
        present = _scratch(task.run, [])[0]
        self.moved = view.moved = scratch.moves(view, self._saved.scratch_folders, present)
        self.rollback = Rollback(view, reader, self._saved, before)
        self._copies = {
            file.path: (file, b"%s/%d/%s" % (self._private, number, os.path.basename(file.path)))
            for number, file in enumerate(self.rollback.private)
        }

    def edit(self, files: list[File], image: Edited) -> None:
        ghosts = self._move_ghosts(files, image)
        checked = {file.path for file in self._saved.files}
        for entry in (file.regular for file in files if file.id not in ghosts):
            if entry.name in checked:  # It may rightly have grown, which CRIU would refuse.
                entry.ClearField("size")
                entry.ClearField("build_id")
            if entry.name in self._copies:
                entry.name = self._copies[entry.name][1]
                entry.ClearField("mode")

    def furnish(self, keeper: Process) -> None:
        task = self._task
        with view_of(keeper.pid, task.user) as view, Changes(view, task.author) as changes:
            for file, path in self._copies.values():
                copy = SavedFile(mode=stat.S_IFREG | 0o700, mtime_ns=file.mtime_ns)
                changes.create(copy, path, self.rollback.content(file))

    def _move_ghosts(self, files: list[File], image: Edited) -> set[int]:
        """CRIU makes a deleted file again where it was, which for an old library is root's."""
        if not self._reader.has(REMAPS):
            return set()
        remaps = Image.parse(self._reader.read_bytes(REMAPS), Remap).entries
        by_id = {file.id: file.regular for file in files}
        ghosts = [remap for remap in remaps if remap.kind == usage.GHOST]
        folders = {os.path.dirname(by_id[ghost.file].name) for ghost in ghosts}
        closed = {folder for folder in folders if not self._view.may_write(folder)}
        moved = {g.stand_in for g in ghosts if os.path.dirname(by_id[g.file].name) in closed}
        for ghost in (ghost for ghost in ghosts if ghost.stand_in in moved):
            name = os.path.basename(by_id[ghost.file].name)[:200]
            by_id[ghost.file].name = b"%s/%s.%d" % (self._private, name, ghost.file)

        def make_own(ghost: Ghost) -> None:
            ghost.uid, ghost.gid = self._task.user.uid, self._reader.manifest.parts[0].process.gid

        image.edit_first("ghost-file-", Ghost, make_own)
        return {remap.file for remap in remaps}


@contextlib.contextmanager
def rolled_back(task: Task, reader: Reader, before: LastRun) -> Iterator[Homecoming]:
    with view_of(task.place.pid, task.user) as view:
        if task.user.contained:
            container.repeat_changes(task, view, reader)
        else:
            private_folder(task).mkdir(0o755, exist_ok=True)
        homecoming = Homecoming(task, reader, view, before)
        with homecoming.rollback.applied(task.author):
            yield homecoming


def _scratch(run: Run, pids: list[int]) -> list[set[bytes]]:
    """As `scratch_folders`, but only those that are local to this node."""
    if user_of(run).contained:
        return [set(), set()]
    return [
        {path for path in map(os.path.realpath, folders) if looks_local(os.fsdecode(path))}
        for folders in scratch_folders(map(processes.environment, [run.shim.pid, *pids]))
    ]


def _places(
    run: Run, key_file: str, own: set[bytes], shared: set[bytes], outputs: set[bytes]
) -> Places:
    told = run.request.process
    store = os.fsencode(os.path.realpath(run.request.job.store))
    spool = bytes(xdg.scratch_folder(run.uid))
    ours = [store, spool, os.fsencode(key_file), *outputs]
    excluded = (*told.exclude, *map(glob.escape, ours))
    return Places(frozenset({*own, *told.carry}), frozenset(shared), excluded)


def _commands(task: Task, pids: list[int]) -> list[tuple[bytes, list[bytes]]]:
    """The closed files of a shared working folder are left to the job's first part."""
    commands = list(map(processes.command, pids))
    if not task.run.request.group.index:
        return commands
    return [(folder, words) for folder, words in commands if inside(folder, SHARED)]


def _began_ns(run: Run) -> int:
    return int(1e9 * (time.time() - (time.monotonic() - run.registered) - _COARSE_CLOCK))


def _earlier(task: Task) -> dict[bytes, SavedFile]:
    for summary in task.run.checkpoints[:1]:
        with (
            contextlib.suppress(RepriseError),  # Then every file is read again.
            task.open_checkpoint(summary.sequence) as reader,
        ):
            return {file.path: file for file in saved_files(reader).files}
    return {}
