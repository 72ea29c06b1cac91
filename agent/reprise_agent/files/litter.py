"""Clearing a node that a job has left. Its checkpoint has all that is removed.

What a person may come looking for stays: what is in a working folder, or named in a command. So do
the closed files in the job's folders while its user has another job here, which may use them too.
"""

import contextlib
import os
import re
import stat
from dataclasses import dataclass

from reprise_agent.files.places import SHARED, Places, inside
from reprise_agent.files.undo.stretches import Stretches
from reprise_agent.files.view import View, view_of
from reprise_agent.job import Job
from reprise_core.linux import maps, processes
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles


@dataclass(frozen=True)
class Litter:
    tops: frozenset[bytes]
    """The node's scratch folders."""
    files: list[SavedFile]
    kept: list[SavedFile]
    """What else the job has written there."""


def litter_of(pids: list[int], places: Places, saved: SavedFiles) -> Litter:
    """While the job is frozen."""
    tops = places.shared if places.outlasts_job else frozenset()
    commands = list(map(processes.command, pids[1:]))
    words = (word for _, arguments in commands for word in arguments[1:])
    named = {os.path.normpath(p) for word in words for p in re.findall(rb"(?:^|[=\s])(/\S+)", word)}
    sought = {folder for folder, _ in commands} | named - tops
    litter = Litter(tops, [], [])
    for file in (file for file in saved.files if inside(file.path, tops)):
        if places.is_own(file.path) and not inside(file.path, {*sought, *places.own}):
            litter.files.append(file)
        elif file.role == SavedFile.ROLE_OWN or file.path in places.written:
            litter.kept.append(file)
    return litter


def clear(job: Job, litter: Litter, stretches: Stretches) -> None:
    """Once the job is dead. Nothing depends on its success."""
    with contextlib.suppress(OSError, RepriseError), view_of(job.shim.pid, job.user) as view:
        others = _others(job) if litter.files else []
        held = {path for pid in others for path in _paths_held(pid)}
        has_company = any(_is_another_job(job, pid) for pid in others)
        kept = list(litter.kept)
        for file in reversed(litter.files):
            is_shared = (
                has_company and not file.in_use and os.path.dirname(file.path) not in litter.tops
            )
            if is_shared or file.path in held or not _remove(view, file):
                kept += [] if stat.S_ISDIR(file.mode) else [file]
        # A log is for going back to an older checkpoint here, which only files that stay need.
        bare = [top for top in litter.tops if not any(inside(f.path, [top]) for f in kept)]
        for key in (key for key in stretches.listed() if key[1] == job.part) if bare else ():
            stretch = stretches.load(*key)
            for folder in (f.path for f in stretch.folders if f.local and inside(f.path, bare)):
                stretches.drop_log(view, os.path.join(folder, stretch.log.encode()))


def _remove(view: View, file: SavedFile) -> bool:
    """Unless somebody has changed it since."""
    if not (status := view.status(file.path)):
        return True
    with contextlib.suppress(OSError):
        if stat.S_ISDIR(file.mode):
            for path, inner in view.entries(file.path):
                if stat.S_ISSOCK(inner.st_mode) and not _is_bound(path):
                    view.do(os.unlink, view.at(path))
            view.do(os.rmdir, view.at(file.path))
            return True
        if (status.st_ino, status.st_size, status.st_mtime_ns) == (
            file.inode,
            file.size,
            file.mtime_ns,
        ):
            view.do(os.unlink, view.at(file.path))
            return True
    return False


def _is_bound(path: bytes) -> bool:
    with open("/proc/net/unix", "rb") as table:
        return b" %s\n" % path in table.read()


def _others(job: Job) -> list[int]:
    ours = {*job.shim.tree(), *job.keeper.tree()}
    return [pid for pid in processes.owned_by(job.user.uid) if pid not in ours]


def _paths_held(pid: int) -> set[bytes]:
    held = {region.path for region in maps.regions_of_all([pid])}
    with contextlib.suppress(PermissionError):
        held.add(processes.command(pid)[0])
    return held | set(map(os.fsencode, processes.descriptors(pid).values()))


def _is_another_job(job: Job, pid: int) -> bool:
    own, theirs = (processes.environment(each).get(b"SLURM_JOB_ID") for each in (job.shim.pid, pid))
    is_job = processes.name(pid) == "reprise-init" or theirs not in (None, own)
    return is_job and not _scratch_of(pid).isdisjoint(_scratch_of(job.shim.pid))


def _scratch_of(pid: int) -> set[tuple[int, int]]:
    with contextlib.suppress(OSError):
        found = (os.stat(b"/proc/%d/root%s" % (pid, folder)) for folder in SHARED)
        return {(status.st_dev, status.st_ino) for status in found}
    return set()
