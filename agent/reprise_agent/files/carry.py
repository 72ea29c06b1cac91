"""The job's files, at a checkpoint."""

import contextlib
import glob
import os
import stat
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import NamedTuple

from reprise_agent.criu.dump import Dump
from reprise_agent.criu.images import REMAPS, Image
from reprise_agent.files import capture, containers, outputs, scratch, usage
from reprise_agent.files.folders import Folders
from reprise_agent.files.litter import Litter, litter_of
from reprise_agent.files.places import Places, closed_files, inside
from reprise_agent.files.undo.recording import Recording, unseen
from reprise_agent.files.undo.table import Table, table_of
from reprise_agent.files.view import View, view_of
from reprise_agent.files.written import Written, recently_written
from reprise_agent.image.folder import FORMAT
from reprise_agent.image.writer import Writer
from reprise_agent.job import Job
from reprise_agent.linux import cgroups
from reprise_agent.store.location import is_local
from reprise_core import xdg
from reprise_core.linux import maps, processes
from reprise_core.linux.mounts import mounts
from reprise_core.linux.native import GATE_FD, LIBRARY_FD, TABLE_FD
from reprise_proto.v1.criu_pb2 import File, Remap
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles

DUMP_ARGUMENTS = ("--file-locks", "--link-remap", "--ghost-limit=1024G")
RESTORE_ARGUMENTS = ("--file-locks", "--skip-file-rwx-check")


class Carried(NamedTuple):
    written: list[SavedFile]
    """The files of which a failed write may be unknown."""
    litter: Litter


def refuse_removed_scratch(job: Job, folders: Folders) -> None:
    with view_of(job.init.pid, job.user) as view:
        scratch.refuse_removed(view, set().union(*folders.scratch([])))


def carry(
    job: Job,
    folders: Folders,
    log: Recording,
    writer: Writer,
    part: Part,
    files: list[File],
    dump: Dump,
    last: SavedFiles,
) -> Carried:
    pids, since_ns, table = job.init.tree(), job.began_ns, log.table
    earlier = {file.path: file for file in last.files}
    outputs.capture(job, writer, part.process)
    relayed = {output.path for output in part.process.outputs}
    remaps = Image.parse(dump.images.get(REMAPS, b""), Remap)
    part.process.cgroup_folders.extend(cgroups.own_folders(job.init.pid))
    entered = job.containers()
    binds = containers.Binds([each.root for each in entered], job.init.pid)
    if (named := containers.name_on_node(entered, binds, pids, files)).containers:
        writer.add_bytes(containers.STREAM, named.SerializeToString())
    with view_of(job.init.pid, job.user) as view:
        usage.resolve_links(view, files, remaps.entries, dump.link_remaps, log.folders)
        uses = usage.find_uses(view, pids, files, remaps.entries, binds)
        uses = {path: use for path, use in uses.items() if not binds.is_made_again(path)}
        places = binds.added_to(_places(job, folders, view, table, earlier))
        working = {binds.on_node(processes.command(pid)[0]) for pid in pids[1:]}
        frozen = capture.FrozenFiles(
            view=view,
            places=replace(places, excluded=(*places.excluded, *map(glob.escape, relayed))),
            uses={path: use for path, use in uses.items() if path not in relayed},
            working_folders=working,
            since_ns=since_ns,
            earlier=earlier,
            gone=last.gone,
            supplied=_supplied(job, uses, table),
            private={bytes(folders.private_folder), *_of_init(job, [TABLE_FD] if table else [])},
        )
        saved = capture.capture(frozen, writer)
        log.unlink_kept(view, (path for path in view.nameless if uses[path].written))
        paths = (file.path for file in saved.files)
        scratch.refuse_removed(view, places.scratch | places.shared, paths)
        written = [file for file in saved.files if _was_written(view, file, since_ns)]
        # What a file server has refused is missing from the copy too.
        mounted = mounts(process=job.init.pid)
        copied = [file for file in written if file.stream and not file.shared]
        served = [f for f in copied if not is_local(os.fsdecode(f.path), mounted)]
        Written(view, job.journal, served).flush()
        closed = [p for p in recently_written(view, places, working, since_ns) if p not in uses]
    if table or any(file.HasField("extents") for file in saved.files):
        part.format = FORMAT
    if REMAPS in dump.images:
        dump.images[REMAPS] = bytes(remaps)
    held = {file.path for file in saved.files if file.stream}
    left_behind = [file for file in part.fingerprint.mapped_files if file.path not in held]
    del part.fingerprint.mapped_files[:]
    part.fingerprint.mapped_files.extend(left_behind)
    lasting = (SavedFile(path=path) for path in closed if not places.is_local(path))
    written = [*(file for file in written if not file.local), *lasting]
    return Carried(written, litter_of(pids, working, places, saved))


def foreseen_bytes(job: Job, folders: Folders) -> int:
    """Roughly what `carry` will copy, found while the job runs."""
    with view_of(job.init.pid, job.user) as view, table_of(job.init, job.user) as table:
        places = _places(job, folders, view, table, ())
        found = [status for _, status in closed_files(view, places, job.began_ns, set())]
        regions = [r for r in maps.regions_of_all(job.init.tree()) if r.path.startswith(b"/")]
        written = {region.path for region in regions if region.shared and region.writable}
        for path in {r.path for r in regions if capture.is_replaceable(places, r.path)} | written:
            with contextlib.suppress(OSError):
                status = view.status(path)
                if not (status and stat.S_ISREG(status.st_mode)):
                    continue
                if path in written or capture.is_library(view, path, status.st_size):
                    found.append(status)
    sizes = {(s.st_dev, s.st_ino): min(s.st_size, 512 * s.st_blocks) for s in found}
    return sum(sizes.values())


def _places(
    job: Job, folders: Folders, view: View, table: Table | None, known: Container[bytes]
) -> Places:
    """With what the job's table says that it made in the folders that it shares."""
    pids = job.init.tree()
    places, owned = folders.places(view, pids, known), table and table.owned()
    if not (table and owned) or unseen(table, pids):
        return places
    exact = all(inside(top, table.watched) or not view.status(top) for top in places.shared)
    return replace(places, made=owned.made, written=owned.written, is_exact=exact)


def _supplied(job: Job, uses: Mapping[bytes, usage.Use], table: Table | None) -> set[bytes]:
    """Init, its libraries, and what a shim has put in the user's scratch folder."""
    spool = [bytes(xdg.scratch_folder(job.run.uid))]
    read = {path for path, use in uses.items() if not use.written and inside(path, spool)}
    libraries = _of_init(job, [LIBRARY_FD, GATE_FD] if table else [])
    return {os.readlink(b"/proc/%d/exe" % job.init.pid), *libraries, *read}


def _of_init(job: Job, descriptors: list[int]) -> list[bytes]:
    links = (b"/proc/%d/fd/%d" % (job.init.pid, fd) for fd in descriptors)
    return [os.readlink(link) for link in links if os.path.islink(link)]


def _was_written(view: View, file: SavedFile, since_ns: int) -> bool:
    if not stat.S_ISREG(file.mode):
        return False
    own = file.role == SavedFile.ROLE_OWN
    return own or view.skew(file.path, file.device).may_be_after(file.ctime_ns, since_ns)
