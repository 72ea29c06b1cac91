"""Taking one file back through the job's changes to it, unless another's are in the way."""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

from reprise_agent.files.last_run import LastRun
from reprise_agent.files.undo.appends import appends_of, locate
from reprise_agent.files.undo.contents import HOLE, Contents, Piece
from reprise_agent.files.undo.records import Kind, Log, Record
from reprise_agent.files.undo.tree import Inode, Tree
from reprise_agent.files.view import View
from reprise_proto.v1.process_pb2 import FoundFile, SavedFile

_OTHERS = "was changed by somebody else"
_LAG_NS = 2_000_000_000
"""A change that is missing from a log was made at most this long before the log's last write."""
_MOST_OPEN = 64


@dataclass(frozen=True)
class Evidence:
    """What is known of who changed a file, beside the records."""

    view: View
    last_run: LastRun
    saved: Mapping[bytes, SavedFile]
    """The checkpoint's files, by path."""
    outputs: Mapping[bytes, FoundFile]
    """As the shim found them."""

    def mtime(self, inode: Inode) -> int:
        found = self.outputs.get(inode.path)
        return found.mtime_ns if found else inode.mtime

    def is_after_job(self, inode: Inode) -> bool:
        """Whether it was written after the job had ended."""
        real = inode.status and not inode.is_past
        return bool(real and self.last_run.ended_before(self.view, inode.path, self.mtime(inode)))

    def may_be_unrecorded(self, inode: Inode, log: Log) -> bool:
        """Whether it changed in the moments whose records a node took with it.

        A yes is noted in the log, since a restore that is taken back leaves a late ctime.
        """
        if not (log.lost_tail and inode.status and inode.status.st_uid == self.view.user.uid):
            return False
        stamp = 0 if stat.S_ISDIR(inode.mode) else inode.status.st_mtime_ns
        if log.unrecorded.get(inode.number) == stamp:
            return True
        changed = self.mtime(inode) if inode.path in self.outputs else inode.status.st_ctime_ns
        late = self.last_run.ended_before(self.view, inode.path, changed)
        if is_jobs := changed >= log.written_ns - _LAG_NS and not late:
            log.unrecorded[inode.number] = stamp
        return is_jobs


class Edits(contextlib.AbstractContextManager["Edits"]):
    def __init__(self, tree: Tree, evidence: Evidence) -> None:
        self._tree = tree
        self._evidence = evidence
        self._view = evidence.view
        self._opened = contextlib.ExitStack()
        self._descriptors: dict[bytes, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()
        self._descriptors.clear()

    def removed(self, removal: Record, history: list[Record]) -> Inode | None:
        """As it was removed, but for the blocks that its history holds."""
        links = (r for r in history if r.kind == Kind.LINKED) if removal.id else ()
        for path in (os.path.join(link.log.folder, link.data) for link in links):
            status = self._view.status(path)
            return self._tree.inode_at(path, status) if status else None
        inode = Inode(removal.inode, removal.mode, removal.mtime, target=removal.data)
        inode.contents = Contents([Piece(removal.size * stat.S_ISREG(removal.mode), HOLE)])
        inode.is_passing = bool(removal.fresh) or stat.S_ISSOCK(removal.mode)
        inode.only_appended = False
        return inode

    def undo(self, inode: Inode, path: bytes, history: list[Record]) -> str:
        """Returns why it cannot be done, if it cannot."""
        first = next(record for record in history if record.kind == Kind.TOUCHED)
        if inode.stays or inode.is_passing:
            return ""
        if stat.S_ISREG(inode.mode):
            kept = any(record.kind in (Kind.BLOCK, Kind.COPIED) for record in history)
            changed = any(record.kind == Kind.CHANGING and not record.check for record in history)
            appended = any(record.kind == Kind.APPENDED for record in history)
            remade = not inode.path and not inode.is_past
            rewritten = kept or changed or remade or self._was_mapped(path, history)
            undo = self._cut if appended and not rewritten else self._revert
            if why := undo(inode, path, first, history):
                inode.stays = True
                return why
        inode.mode, inode.folder, inode.is_past = first.mode, first.log.folder, True
        return ""

    def _revert(self, inode: Inode, path: bytes, first: Record, history: list[Record]) -> str:
        if self._others_changed(inode, path, first, history):
            return _OTHERS
        try:
            layers = list(self._kept(history))
        except LookupError:
            return "was rewritten, and the copy of it that was kept is gone or altered"
        inode.contents = inode.contents.overlaid(layers).resized(first.size)
        inode.mtime, inode.only_appended = first.mtime, False
        return ""

    def _others_changed(
        self, inode: Inode, path: bytes, first: Record, history: list[Record]
    ) -> bool:
        evidence, unsynced = self._evidence, first.inode in first.log.unsynced
        if self._was_mapped(path, history) or any(
            record.log is not first.log for record in history
        ):
            return evidence.is_after_job(inode)  # No one log knows how the job left it.
        if any(record.kind == Kind.OTHERS for record in history) and not unsynced:
            return True
        states = (Kind.TOUCHED, Kind.SETTLED, Kind.CHANGING, Kind.APPENDED)
        last = next(record for record in reversed(history) if record.kind in states)
        if not (inode.path or inode.is_past):
            return False
        if last.kind in (Kind.CHANGING, Kind.APPENDED) or unsynced:
            return evidence.is_after_job(inode)
        if (inode.contents.size, inode.mtime) == (last.size, last.mtime):
            return False
        # A power cut may have taken the job's last writes, or the last records of them.
        lost_writes = first.mtime <= inode.mtime <= last.mtime
        return not (lost_writes or evidence.may_be_unrecorded(inode, first.log))

    def _was_mapped(self, path: bytes, history: list[Record]) -> bool:
        saved = self._evidence.saved.get(path)
        return bool(saved and saved.mapped_for_writing) or any(
            r.kind == Kind.MAPPED for r in history
        )

    def _kept(self, history: list[Record]) -> Iterator[tuple[int, Piece]]:
        for record in history:
            if record.kind == Kind.BLOCK:
                source = record.log.path if record.check else HOLE
                yield record.offset, Piece(record.size, source, record.check)
            elif record.kind == Kind.COPIED:
                copy = os.path.join(record.log.folder, record.data)
                status = self._view.status(copy)
                end = record.offset + record.size
                if not status or (status.st_size, status.st_mtime_ns) != (end, record.mtime):
                    raise LookupError
                yield record.offset, Piece(record.size, copy, record.offset)

    def _cut(self, inode: Inode, path: bytes, first: Record, history: list[Record]) -> str:
        contents, size = inode.contents, inode.contents.size
        read = partial(contents.read, descriptor=self._descriptor)
        anchor = next(
            (r.data for r in history if r.kind == Kind.ANCHOR and r.log is first.log), b""
        )
        unmoved = size >= first.size and read(first.size - len(anchor), len(anchor)) == anchor
        ranges = locate(appends_of(history), read, size, first.size if unmoved else None)
        if ranges is None:
            return _OTHERS
        end = ranges[-1][1] if ranges else first.size
        if end < size and any(record.log.lost_tail for record in history) and not inode.is_past:
            found, saved = self._evidence.outputs.get(path), self._evidence.saved.get(path)
            alone = unmoved and sum(b - a for a, b in ranges) == end - first.size
            alone &= not (saved and saved.shared) and all(r.kind != Kind.OTHERS for r in history)
            if alone and any(self._evidence.may_be_unrecorded(inode, r.log) for r in history):
                ranges.append((end, max(end, min(size, found.size)) if found else size))
            elif self._evidence.mtime(inode) >= first.log.written_ns - _LAG_NS:
                return "ends with lines of which it is not known whether they are the job's"
        inode.contents = contents.without(ranges)
        if unmoved and inode.contents.size == first.size:
            inode.mtime = first.mtime
        return ""

    def _descriptor(self, path: bytes) -> int:
        if path not in self._descriptors:
            if len(self._descriptors) == _MOST_OPEN:
                self.__exit__()
            self._descriptors[path] = self._opened.enter_context(self._view.opened(path))
        return self._descriptors[path]
