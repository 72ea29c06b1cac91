"""The job's files, at a checkpoint."""

import contextlib
import glob
import os
import stat
import time
from collections.abc import Mapping
from pathlib import Path

from reprise_agent.criu.dump import Dump
from reprise_agent.criu.images import REMAPS, Image
from reprise_agent.files import capture, scratch, usage
from reprise_agent.files.other_writers import OtherWriters
from reprise_agent.files.places import (
    SHARED,
    Places,
    closed_files,
    inside,
    is_system,
    scratch_folders,
)
from reprise_agent.files.rollback import saved_files
from reprise_agent.files.view import View, view_of
from reprise_agent.image.writer import Writer
from reprise_agent.linux import cgroups
from reprise_agent.store.location import is_local, looks_local
from reprise_agent.worker import container
from reprise_agent.worker.journal import process_of, user_of
from reprise_agent.worker.task import Task
from reprise_agent.worker.written import Written
from reprise_core import xdg
from reprise_core.apiserver.names import PRIVATE_FOLDER
from reprise_core.linux import maps, processes
from reprise_core.linux.mounts import mounts
from reprise_proto.errors import RepriseError
from reprise_proto.v1.criu_pb2 import File, Remap
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.process_pb2 import SavedFile
from reprise_proto.v1.worker_pb2 import Run

DUMP_ARGUMENTS = ("--file-locks", "--link-remap", "--ghost-limit=1024G")
RESTORE_ARGUMENTS = ("--file-locks", "--skip-file-rwx-check")


def private_folder(task: Task) -> Path:
    """Empty, except in a restored job's mount namespace."""
    return Path(PRIVATE_FOLDER) if task.user.contained else task.toolkit.folder.with_name("private")


def refuse_removed_scratch(task: Task) -> None:
    with view_of(task.init.pid, task.user) as view:
        scratch.refuse_removed(view, set().union(*scratch_of(task.run, [])))


def carry(
    task: Task,
    writer: Writer,
    part: Part,
    files: list[File],
    dump: Dump,
    other_writers: OtherWriters,
) -> list[SavedFile]:
    """Returns the files that the job has written, and of which a failed write may be unknown."""
    pids, outputs = task.init.tree(), {output.path for output in part.process.outputs}
    own, shared = scratch_of(task.run, pids)
    remaps = Image.parse(dump.images.get(REMAPS, b""), Remap)
    part.process.cgroup_folders.extend(cgroups.own_folders(task.init.pid))
    with view_of(task.init.pid, task.user) as view:
        usage.resolve_links(view, files, remaps.entries, dump.link_remaps)
        uses = usage.find_uses(view, pids, files, remaps.entries)
        since_ns, earlier = began_ns(task.run), _earlier(task)
        if task.user.contained:
            places = container.places(task.run, view, since_ns, earlier)
        else:
            places = _places(task.run, task.order.key_file, own, shared, outputs)
        scene = capture.Scene(
            view=view,
            places=places,
            scratch=own,
            uses={path: use for path, use in uses.items() if path not in outputs},
            other_writers=other_writers,
            commands=_commands(task, pids[1:]),
            since_ns=since_ns,
            earlier=earlier,
            supplied=_supplied(task, uses),
            private=bytes(private_folder(task)),
        )
        saved = capture.capture(scene, writer)
        scratch.refuse_removed(view, own | shared, (file.path for file in saved.files))
        written = [file for file in saved.files if _was_written(view, file, since_ns)]
        # What a file server has refused is missing from the copy too.
        copied = [file for file in written if file.stream and not file.shared]
        mounted = mounts(process=task.init.pid)
        served = [f for f in copied if not is_local(os.fsdecode(f.path), mounted)]
        Written(view, task.journal, served).flush()
    if REMAPS in dump.images:
        dump.images[REMAPS] = bytes(remaps)
    held = {file.path for file in saved.files if file.stream}
    left_behind = [file for file in part.fingerprint.mapped_files if file.path not in held]
    del part.fingerprint.mapped_files[:]
    part.fingerprint.mapped_files.extend(left_behind)
    return [file for file in written if not file.local and (file.shared or not file.stream)]


def _supplied(task: Task, uses: Mapping[bytes, usage.Use]) -> set[bytes]:
    """Init, and what a shim has put in the user's scratch folder, such as a batch script."""
    spool = [bytes(xdg.scratch_folder(task.run.uid))]
    read = {path for path, use in uses.items() if not use.written and inside(path, spool)}
    return {os.readlink(b"/proc/%d/exe" % task.init.pid), *read}


def _was_written(view: View, file: SavedFile, since_ns: int) -> bool:
    if not stat.S_ISREG(file.mode):
        return False
    own = file.role == SavedFile.ROLE_OWN
    return own or view.skew(file.path, file.device).may_be_after(file.ctime_ns, since_ns)


def foreseen_bytes(run: Run, key_file: str) -> int:
    """Roughly what `carry` will copy, found while the job runs: local files and libraries."""
    init = process_of(run.init)
    pids = init.tree()
    with view_of(init.pid, user_of(run)) as view:
        if view.user.contained:
            places, mapped = container.places(run, view, began_ns(run), ()), set()
        else:
            own, shared = scratch_of(run, pids)
            places = _places(run, key_file, own, shared, set())
            mapped = {region.path for region in maps.regions_of_all(pids)}
        found = [status for _, status in closed_files(view, places, began_ns(run), set(), set())]
        found += filter(None, map(view.status, filter(is_system, mapped)))
    sizes = {(s.st_dev, s.st_ino): min(s.st_size, 512 * s.st_blocks) for s in found}
    return sum(sizes.values())


def scratch_of(run: Run, pids: list[int]) -> list[set[bytes]]:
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


def began_ns(run: Run) -> int:
    return int(1e9 * (time.time() - (time.monotonic() - run.registered)))


def _earlier(task: Task) -> dict[bytes, SavedFile]:
    for summary in task.run.checkpoints[:1]:
        with (
            contextlib.suppress(RepriseError),  # Then every file is read again.
            task.open_checkpoint(summary.sequence) as reader,
        ):
            return {file.path: file for file in saved_files(reader).files}
    return {}
