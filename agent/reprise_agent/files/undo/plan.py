"""From the tree as it was to the steps that make it so. Each step can be repeated, and reversed.

First files are patched where they are. Then every name that is out of place is moved away, and
only then is each moved to where it was. So no step stands in another's way.
"""

import contextlib
import os
import stat
from collections.abc import Callable

from reprise_agent.files import patches
from reprise_agent.files.places import inside
from reprise_agent.files.undo.tree import Inode, Name, Tree
from reprise_agent.files.undone import Undone
from reprise_agent.files.view import View
from reprise_core.linux import syscalls
from reprise_proto.v1.undo_pb2 import Patch, UndoPlan

STEPS = 3


class Planner:
    """It writes only into the logs' folders."""

    def __init__(self, view: View, undone: Undone, plan: UndoPlan, work: bytes) -> None:
        self._view = view
        self._undone = undone
        self._plan = plan
        self._work = work
        self._made: dict[Inode, bytes] = {}

    def fill(self, tree: Tree) -> None:
        for inode in tree.inodes():
            if inode.is_past and not (inode.stays or inode.is_passing):
                self._patch(inode)
        moved = [name for name in tree.moved if name.place != name.home]
        leaving = {name for name in moved if name.path and name.earlier_path() is None}
        removals, returns = [], []
        for number, name in enumerate(moved):
            target = name.earlier_path()
            if target and (name.path or not name.inode.is_passing):
                stop = self._work_path(name.folder, number)
                removals += [(name.path, stop)] if name.path else []
                returns.append((target, stop))
                if not name.path:
                    self._make(name.inode, stop)
            elif name.path and not _goes_along(name, leaving, tree):
                removals.append((name.path, self._undone.place_for(name.path, name.folder)))
        for source, target in sorted(removals, reverse=True):
            self._plan.removals.add(source=source, target=target)
        for target, source in sorted(returns):
            self._plan.returns.add(source=source, target=target)

    def _patch(self, inode: Inode) -> None:
        now, size = inode.status, inode.contents.size
        assert now
        if not stat.S_ISREG(inode.mode):
            if now.st_mode != inode.mode:
                patch = self._plan.patches.add(path=inode.path)
                patch.before.mode, patch.after.mode = now.st_mode, inode.mode
            return
        after = Patch.Side(size=size, mode=inode.mode, extents=inode.contents.extents(inode.path))
        after.mtime_ns = inode.mtime  # Or the patch would pass for a write after the job's end.
        replaces = bool(after.extents) or size != now.st_size
        if replaces or (inode.mode, inode.mtime) != (now.st_mode, now.st_mtime_ns):
            kept = self._undone.place_for(inode.path, inode.folder) if replaces else b""
            shared = inode.only_appended and replaces
            patch = patches.prepare(self._view, inode.path, after, now, kept, shared=shared)
            self._plan.patches.append(patch)

    def _work_path(self, folder: bytes, number: int) -> bytes:
        if (work := os.path.join(folder, self._work)) not in self._plan.work_folders:
            self._view.make_folders(work)
            self._plan.work_folders.append(work)
        return b"%s/%d" % (work, number)

    def _make(self, inode: Inode, path: bytes) -> None:
        view, place = self._view, self._view.at(path)
        if source := inode.path or self._made.get(inode):
            view.do(os.link, view.at(source), place)
            return
        if stat.S_ISLNK(inode.mode):
            view.do(os.symlink, inode.target, place)
            return
        if stat.S_ISDIR(inode.mode):
            view.do(os.mkdir, place)
        elif stat.S_ISFIFO(inode.mode):
            view.do(os.mkfifo, place)
        else:
            with view.opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
                patches.write_extents(view, fd, inode.contents.extents(path))
                view.do(os.ftruncate, fd, inode.contents.size)
            self._made[inode] = path
        view.do(os.chmod, place, stat.S_IMODE(inode.mode))
        view.do(os.utime, place, ns=(inode.mtime, inode.mtime))


def _goes_along(name: Name, leaving: set[Name], tree: Tree) -> bool:
    """With a folder above it that is set aside too."""
    while name.home:
        name = name.home[0]
        if name in tree.moved and name.place != name.home:
            return name in leaving
    return False


def carry_out(view: View, plan: UndoPlan, until: int, save: Callable[[UndoPlan], None]) -> None:
    """Forward or back, until so many steps are done. `save` makes the plan durable."""
    while plan.steps_done != until:
        forward = plan.steps_done < until
        if not forward:  # A step that is half taken back counts as not done.
            plan.steps_done -= 1
            save(plan)
        take_step(view, plan, forward=forward)
        if forward:
            plan.steps_done += 1
            save(plan)


def take_step(view: View, plan: UndoPlan, *, forward: bool) -> None:
    """The first that is not done. What was on another node's own disk is passed over."""
    elsewhere = [os.path.dirname(log) for log in plan.logs if not view.status(log)]

    def is_here(path: bytes, *in_log_folder: bytes) -> bool:
        """This node's disk may have another file of that name."""
        return bool(view.status(path)) and not any(inside(p, elsewhere) for p in in_log_folder)

    _sync(view, plan)
    for patch in plan.patches if plan.steps_done == 0 else ():
        if is_here(patch.path, *(e.source for e in [*patch.before.extents, *patch.after.extents])):
            patches.apply(view, patch, forward=forward)
    moves = {1: [*plan.removals], 2: [*plan.returns]}.get(plan.steps_done, [])
    for move in moves if forward else reversed(moves):
        source, target = (move.source, move.target) if forward else (move.target, move.source)
        if is_here(source, source, target) and not view.status(target):
            view.move(source, target)
    _sync(view, plan)


def _sync(view: View, plan: UndoPlan) -> None:
    for folder in {os.path.dirname(log) for log in plan.logs}:
        with contextlib.suppress(FileNotFoundError), view.opened_folder(folder) as fd:
            syscalls.sync_file_system(fd)
