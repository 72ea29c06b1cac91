"""The job's files, at a checkpoint."""

import glob
import os
import stat
from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from reprise_agent.criu.dump import Dump
from reprise_agent.criu.images import REMAPS, Image
from reprise_agent.files import capture, outputs, scratch, usage
from reprise_agent.files.other_writers import find_other_writers
from reprise_agent.files.places import SHARED, Places, Scratch, closed_files, inside, is_system
from reprise_agent.files.view import View, view_of
from reprise_agent.files.written import Written
from reprise_agent.image.reader import Reader
from reprise_agent.image.writer import Writer
from reprise_agent.job import Job
from reprise_agent.linux import cgroups
from reprise_agent.store.location import is_local
from reprise_core import xdg
from reprise_core.linux import maps, processes
from reprise_core.linux.mounts import mounts
from reprise_proto.v1.criu_pb2 import File, Remap
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.process_pb2 import SavedFile

DUMP_ARGUMENTS = ("--file-locks", "--link-remap", "--ghost-limit=1024G")
RESTORE_ARGUMENTS = ("--file-locks", "--skip-file-rwx-check")


class Folders(Protocol):
    """What the files ask of the place where a job runs."""

    private_folder: Path
    """Empty, except in a restored job's mount namespace."""

    def scratch(self, pids: list[int]) -> Scratch:
        """The node's scratch folders that these processes, or the shim, were told of."""

    def places(self, view: View, pids: list[int], known: Container[bytes]) -> Places:
        """Where the files are that must travel. `known` are in the last checkpoint."""

    def prepare_restore(self, view: View, reader: Reader) -> None:
        """Before the job's files are rolled back."""


def refuse_removed_scratch(job: Job, folders: Folders) -> None:
    with view_of(job.init.pid, job.user) as view:
        scratch.refuse_removed(view, set().union(*folders.scratch([])))


def carry(
    job: Job,
    folders: Folders,
    writer: Writer,
    part: Part,
    files: list[File],
    dump: Dump,
    earlier: Mapping[bytes, SavedFile],
) -> list[SavedFile]:
    """Returns the files that the job has written, and of which a failed write may be unknown."""
    pids, since_ns = job.init.tree(), job.began_ns
    other_writers = find_other_writers(job.user.uid, job.shim.pid, pids)
    outputs.capture(job, writer, part.process, other_writers)
    relayed = {output.path for output in part.process.outputs}
    remaps = Image.parse(dump.images.get(REMAPS, b""), Remap)
    part.process.cgroup_folders.extend(cgroups.own_folders(job.init.pid))
    with view_of(job.init.pid, job.user) as view:
        usage.resolve_links(view, files, remaps.entries, dump.link_remaps)
        uses = usage.find_uses(view, pids, files, remaps.entries)
        places = folders.places(view, pids, earlier)
        frozen = capture.FrozenFiles(
            view=view,
            places=replace(places, excluded=(*places.excluded, *map(glob.escape, relayed))),
            uses={path: use for path, use in uses.items() if path not in relayed},
            other_writers=other_writers,
            commands=_commands(job, pids[1:]),
            since_ns=since_ns,
            earlier=earlier,
            supplied=_supplied(job, uses),
            private=bytes(folders.private_folder),
        )
        saved = capture.capture(frozen, writer)
        paths = (file.path for file in saved.files)
        scratch.refuse_removed(view, places.scratch | places.shared, paths)
        written = [file for file in saved.files if _was_written(view, file, since_ns)]
        # What a file server has refused is missing from the copy too.
        copied = [file for file in written if file.stream and not file.shared]
        mounted = mounts(process=job.init.pid)
        served = [f for f in copied if not is_local(os.fsdecode(f.path), mounted)]
        Written(view, job.journal, served).flush()
    if REMAPS in dump.images:
        dump.images[REMAPS] = bytes(remaps)
    held = {file.path for file in saved.files if file.stream}
    left_behind = [file for file in part.fingerprint.mapped_files if file.path not in held]
    del part.fingerprint.mapped_files[:]
    part.fingerprint.mapped_files.extend(left_behind)
    return [file for file in written if not file.local and (file.shared or not file.stream)]


def _supplied(job: Job, uses: Mapping[bytes, usage.Use]) -> set[bytes]:
    """Init, and what a shim has put in the user's scratch folder, such as a batch script."""
    spool = [bytes(xdg.scratch_folder(job.run.uid))]
    read = {path for path, use in uses.items() if not use.written and inside(path, spool)}
    return {os.readlink(b"/proc/%d/exe" % job.init.pid), *read}


def _was_written(view: View, file: SavedFile, since_ns: int) -> bool:
    if not stat.S_ISREG(file.mode):
        return False
    own = file.role == SavedFile.ROLE_OWN
    return own or view.skew(file.path, file.device).may_be_after(file.ctime_ns, since_ns)


def foreseen_bytes(job: Job, folders: Folders) -> int:
    """Roughly what `carry` will copy, found while the job runs: local files and libraries."""
    pids = job.init.tree()
    with view_of(job.init.pid, job.user) as view:
        places = folders.places(view, pids, ())
        mapped = {r.path for r in maps.regions_of_all(pids)} if places.updatable else set()
        found = [status for _, status in closed_files(view, places, job.began_ns, set(), set())]
        found += filter(None, map(view.status, filter(is_system, mapped)))
    sizes = {(s.st_dev, s.st_ino): min(s.st_size, 512 * s.st_blocks) for s in found}
    return sum(sizes.values())


def _commands(job: Job, pids: list[int]) -> list[tuple[bytes, list[bytes]]]:
    """The closed files of a shared working folder are left to the job's first part."""
    commands = map(processes.command, pids)
    return [(cwd, words) for cwd, words in commands if not job.part or inside(cwd, SHARED)]
