"""Taking a tree of files back through a job's records, from the newest. Nothing changes yet.

A record was written before its call, which may have failed or never come. So each is undone only
if the tree shows that it was made.
"""

import os
import stat
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from reprise_agent.files.undo.edits import Edits, Evidence
from reprise_agent.files.undo.records import Kind, Log, Record
from reprise_agent.files.undo.tree import Inode, Name, Tree
from reprise_agent.files.usage import is_silly

_OF_NAMES = {Kind.CREATED, Kind.REMOVED, Kind.RENAMED, Kind.EXCHANGED, Kind.TOUCHED, Kind.LISTED}


class Replay:
    def __init__(self, tree: Tree, edits: Edits, evidence: Evidence) -> None:
        self.conflicts: dict[bytes, str] = {}
        """Why each of these paths cannot go back."""
        self._tree = tree
        self._edits = edits
        self._evidence = evidence
        self._by_id: dict[tuple[Log, int], list[Record]] = defaultdict(list)
        self._removed: set[int] = set()
        self._swept: set[Name] = set()
        self._excused = False
        self._to_unmake: Counter[bytes] = Counter()
        """The names that are made by records which have yet to be undone."""

    def run(self, logs: Iterable[Log]) -> None:
        ordered = sorted(
            (record for log in logs for record in log.records),
            key=lambda record: (record.log.sequence, record.time),
        )
        self._removed = {record.inode for record in ordered if record.kind == Kind.REMOVED}
        undo = {
            Kind.CREATED: self._uncreate,
            Kind.REMOVED: self._unremove,
            Kind.RENAMED: self._unrename,
            Kind.EXCHANGED: self._exchange,
            Kind.TOUCHED: self._unchange,
            Kind.LISTED: self._unlist,
        }
        of_names = list(self._grouped(ordered))
        self._to_unmake.update(map(_name_made, of_names))
        for record in reversed(of_names):
            self._to_unmake[_name_made(record)] -= 1
            self._excused = record.log.left_behind
            undo[Kind(record.kind)](record)

    def _grouped(self, records: list[Record]) -> Iterator[Record]:
        """Sorts those of a file under its id, which is one for all the parts that touched it."""
        first: dict[tuple[int, bytes, int], Record] = {}
        for record in records:
            key = record.log, record.id
            if record.kind == Kind.TOUCHED:
                same = record.log.sequence, record.log.folder, record.inode
                earlier = first.setdefault(same, record)
                if earlier.log is not record.log and earlier.path == record.path:
                    self._by_id[key] = self._by_id[earlier.log, earlier.id]
                    self._by_id[key].append(record)
                    continue
                first[same] = record
            self._by_id[key].append(record)
            if record.kind == Kind.REMOVED:
                first.pop((record.log.sequence, record.log.folder, record.inode), None)
            if record.kind in _OF_NAMES:
                yield record

    def _unchange(self, record: Record) -> None:
        name = self._tree.find(record.path)
        if name and record.fresh and record.log.lost_tail and name.inode.number != record.inode:
            return  # It has given its name to another.
        if name and stat.S_IFMT(name.inode.mode) == stat.S_IFMT(record.mode):
            why = self._edits.undo(name.inode, record.path, self._by_id[record.log, record.id])
        else:
            saved = self._evidence.saved.get(record.path)
            comes_back = not name and saved and saved.local  # From the image, as on a new node.
            why = "" if record.fresh or comes_back or record.path in self.conflicts else "is gone"
        self._conflict(record.path, why)

    def _uncreate(self, record: Record) -> None:
        name, own = self._tree.find(record.path), self._by_id[record.log, record.id]
        if not name or any(other.kind == Kind.CANCELLED for other in own):
            return
        inode = name.inode
        is_it = not inode.has_aliases or any(other.inode == inode.number for other in own)
        if record.mode and (
            stat.S_IFMT(inode.mode) != record.mode or (inode.contents.size and not is_it)
        ):
            self._displace(name, record)
            return
        if stat.S_ISDIR(record.mode) and not self._emptied(name, record):
            return
        if stat.S_ISREG(record.mode) and inode.contents.size and not inode.is_passing:
            if inode.is_past or inode.stays:  # What is left in it is others'.
                return
            if not self._evidence.may_be_unrecorded(inode, record.log):
                self._conflict(record.path, "was written by somebody else")
                return
        if not (record.mode or inode.has_aliases) and self._evidence.is_after_job(inode):
            self._conflict(record.path, "was changed by somebody else")
            return
        inode.is_passing |= stat.S_ISREG(record.mode) and is_it
        self._tree.take(name, record.log.folder)

    def _emptied(self, folder: Name, record: Record) -> bool:
        """Whether all that is left in a folder that the job made is the job's too."""
        others = [
            step
            for step, name in self._tree.children(folder)
            if (name.inode.is_past and not name.inode.has_aliases)
            or not self._evidence.may_be_unrecorded(name.inode, record.log)
        ]
        for step in others:
            self._conflict(
                os.path.join(record.path, step), "is another's, in a folder of the job's"
            )
        return not others

    def _unlist(self, record: Record) -> None:
        folder = self._tree.find(record.path)
        if not (folder and record.check and record.log.lost_tail):
            return
        pieces = self._by_id[record.log, record.id]
        listed = {step for piece in pieces for step in piece.data.split(b"\0")}
        for step, name in self._tree.children(folder):
            is_new = step not in listed and name.place == name.home
            is_new &= not self._to_unmake[os.path.join(record.path, step)]  # Its call came later.
            is_new &= name.inode.path not in self._evidence.outputs  # Opened for this very run.
            if is_new and self._evidence.may_be_unrecorded(name.inode, record.log):
                self._tree.take(name, record.log.folder)

    def _take_silly_names(self, record: Record) -> None:
        """Those of files that the job had removed and held open. Its node never let go of them."""
        folder = self._tree.find(os.path.dirname(record.path))
        if folder and folder not in self._swept and record.log.records[-1].kind != Kind.ENDED:
            self._swept.add(folder)
            for _, name in self._tree.children(folder):
                if is_silly(name.path) and name.inode.number in self._removed:
                    self._tree.take(name, record.log.folder)

    def _unremove(self, record: Record) -> None:
        self._take_silly_names(record)
        if there := self._tree.find(record.path):
            alike = stat.S_IFMT(there.inode.mode) == stat.S_IFMT(record.mode)
            if alike and (there.inode.number == record.inode or stat.S_ISDIR(record.mode)):
                return  # It failed.
            if not self._displace(there, record):
                return
        inode = self._edits.removed(record, self._by_id[record.log, record.id])
        if inode is None:
            self._conflict(record.path, "was removed, and the link to it that was kept is gone")
        elif not self._tree.put(Name(inode), record.path, record.log.folder) and not record.fresh:
            self._conflict(record.path, "has lost its folder")

    def _unrename(self, record: Record) -> None:
        there = self._tree.find(record.path)
        if there and (there.inode.number == record.inode or not self._displace(there, record)):
            return
        name = self._tree.find(record.data)
        if not (name and stat.S_IFMT(name.inode.mode) == stat.S_IFMT(record.mode)):
            if not record.fresh:
                self._conflict(record.data, "is gone")
                self.conflicts.setdefault(record.path, "")
                return
            name = Name(Inode(record.inode, record.mode, is_passing=True))
        if not self._tree.put(name, record.path, record.log.folder) and not record.fresh:
            self._conflict(record.path, "has lost its folder")

    def _exchange(self, record: Record) -> None:
        one, other = self._tree.find(record.path), self._tree.find(record.data)
        if not (one and other):
            self._conflict(record.data if one else record.path, "is gone")
        elif one.inode.number != record.inode:
            self._tree.take(other, record.log.folder)
            self._tree.put(one, record.data, record.log.folder)
            self._tree.put(other, record.path, record.log.folder)

    def _displace(self, name: Name, record: Record) -> bool:
        """Takes out what no record explains, if it may be the job's all the same."""
        if is_jobs := self._evidence.may_be_unrecorded(name.inode, record.log):
            self._tree.take(name, record.log.folder)
        else:
            self._conflict(record.path, "was made anew by somebody else")
            name.inode.stays = True
        return is_jobs

    def _conflict(self, path: bytes, why: str) -> None:
        if why and not self._excused:
            self.conflicts.setdefault(path, why)


def _name_made(record: Record) -> bytes:
    return {Kind.CREATED: record.path, Kind.RENAMED: record.data}.get(Kind(record.kind), b"")
