"""What the store knows of a job's undo logs, and the folders in which those are."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable

from google.protobuf.message import Message

from reprise_agent.files.undone import UNDONE
from reprise_agent.files.view import View, lineage
from reprise_agent.history import records
from reprise_agent.history.history import UNDO
from reprise_agent.history.retention import stored
from reprise_agent.image.folder import JobFolder
from reprise_agent.store.protocol import Missing
from reprise_core.addresses import is_bucket
from reprise_proto.errors import RepriseError
from reprise_proto.v1.undo_pb2 import Stretch, UndoneFolders, UndoPlan

_STRETCH = re.compile(r"([0-9]{8,18})-([0-9]{1,5})")
_LARGEST = 1 << 30


class Stretches:
    def __init__(self, folder: JobFolder, part: int = 0, *, read_only: bool = False) -> None:
        """`read_only` is for a drill, whose changes go nowhere and whose job may be running."""
        self._folder = folder
        self.read_only = read_only
        self.part = part
        self.job = self._derived(b"folder").hex()[:16].encode()
        """The name of its folder on each file system but the store's."""
        self.home = home_of(folder.store.location, folder.key(""))
        """Its folder in the store, if that is a directory."""

    def key(self, log: bytes) -> bytes:
        return self._derived(os.path.basename(log))

    def folders(self, stretch: Stretch) -> list[bytes]:
        return [folder.path or self.home for folder in stretch.folders]

    def is_folder(self, path: bytes) -> bool:
        """Whether a recorder could have made it. The job itself can report any."""
        pattern = rb"/(.+/)?\.reprise-undo-[0-9]+/" + self.job
        return bool(re.fullmatch(pattern, path, re.DOTALL)) and os.path.normpath(path) == path

    def folder_for(self, view: View, path: bytes) -> bytes:
        """In the store if the job can see that, or else as far up from `path` as it can write."""
        if self.has_home(view):
            view.make_folders(self.home)
            return self.home
        for top in reversed([*lineage(os.path.dirname(path)), b""]):
            place = b"%s/.reprise-undo-%d" % (top, view.user.uid)
            with contextlib.suppress(OSError):
                view.make_folders(place)
                status = view.status(place)
                if status and status.st_uid == view.user.uid:
                    view.make_folders(folder := os.path.join(place, self.job))
                    return folder
        raise PermissionError(0, "there is no folder in which to keep what it holds now")

    def has_home(self, view: View) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.home and view.status(os.path.dirname(self.home) + b"/key"))
        return False

    def listed(self) -> list[tuple[int, int]]:
        """Each one's sequence and part, oldest first."""
        found = map(_STRETCH.fullmatch, self._folder.list(UNDO))
        return sorted((int(match[1]), int(match[2])) for match in found if match)

    def load(self, sequence: int, part: int) -> Stretch:
        return self._folder.get(f"{UNDO}{sequence:08}-{part}", Stretch, _LARGEST)

    def save(self, stretch: Stretch) -> None:
        self._put(f"{UNDO}{stretch.sequence:08}-{stretch.part}", stretch)

    def drop(self, view: View, sequence: int, part: int) -> None:
        with contextlib.suppress(RepriseError):  # Then its logs stay until the job is removed.
            self.drop_logs(view, self.load(sequence, part))
        self._delete(f"{UNDO}{sequence:08}-{part}")

    def drop_logs(self, view: View, stretch: Stretch) -> None:
        for folder in self.folders(stretch):
            self.drop_log(view, os.path.join(folder, stretch.log.encode()))

    def drop_log(self, view: View, log: bytes) -> None:
        remove_log(view, log)
        self._tidy(view, os.path.dirname(log))

    def prune(self, view: View) -> None:
        """Drops this part's that no kept checkpoint needs, and all once there is none."""
        listed = self.listed()  # First, so that none is of a later run.
        logs = [path for path, _ in view.entries(self.home)] if self.home else []
        if not (listed or logs) or not (record := records.newest(self._folder)):
            return
        kept = [checkpoint.sequence for checkpoint in stored(record)]
        over = not kept and record.state != record.RUNNING

        def is_spent(sequence: int, part: int) -> bool:
            return over or bool(kept and part == self.part and sequence < min(kept))

        for sequence, part in listed:
            if is_spent(sequence, part):
                self.drop(view, sequence, part)
        for log in logs:  # A crash can leave one that no stretch names.
            name = _STRETCH.match(os.fsdecode(os.path.basename(log)))
            if name and is_spent(int(name[1]), int(name[2])):
                self.drop_log(view, log)
        if over:
            self.drop_drafts()

    def drop_drafts(self) -> None:
        """Those that this part's writers left as they died. None may be at work."""
        for name in self._folder.list(UNDO):
            if re.match(rf"\w+-{self.part}\.", name):
                self._delete(UNDO + name)

    def plan(self, part: int) -> UndoPlan | None:
        with contextlib.suppress(Missing):
            return self._folder.get(f"{UNDO}plan-{part}", UndoPlan, _LARGEST)
        return None

    def save_plan(self, plan: UndoPlan) -> None:
        self._put(f"{UNDO}plan-{self.part}", plan)

    def drop_plan(self) -> None:
        self._delete(f"{UNDO}plan-{self.part}")

    def register_undone(self, folder: bytes) -> None:
        name, path = f"undone-{self.part}", b"" if folder == self.home else folder
        if path not in (known := self._undone([name])):
            self._put(UNDO + name, UndoneFolders(paths=[*known, path]))

    def undone_folders(self) -> list[bytes]:
        names = [name for name in self._folder.list(UNDO) if re.fullmatch(r"undone-\d+", name)]
        return sorted({os.path.join(path or self.home, UNDONE) for path in self._undone(names)})

    def remove_all(self, view: View) -> None:
        """Its logs and what was undone, as far as they are in that view."""
        for sequence, part in self.listed():
            self.drop(view, sequence, part)
        for undone in self.undone_folders():
            view.remove_tree(undone)
            self._tidy(view, os.path.dirname(undone))

    def _put(self, path: str, message: Message) -> None:
        if not self.read_only:
            self._folder.put(path, message)

    def _delete(self, path: str) -> None:
        if not self.read_only:
            self._folder.delete(path)

    def _tidy(self, view: View, folder: bytes) -> None:
        view.remove_if_empty(folder)
        if folder != self.home:
            view.remove_if_empty(os.path.dirname(folder))

    def _undone(self, names: Iterable[str]) -> list[bytes]:
        paths: list[bytes] = []
        for name in names:
            with contextlib.suppress(Missing):
                paths += self._folder.get(UNDO + name, UndoneFolders, _LARGEST).paths
        return paths

    def _derived(self, purpose: bytes) -> bytes:
        return hashlib.blake2s(b"undo log " + purpose, key=self._folder.keys.hash).digest()


def home_of(store: str, job_prefix: str) -> bytes:
    return b"" if is_bucket(store) else os.fsencode(f"{os.path.realpath(store)}/{job_prefix}files")


def remove_log(view: View, log: bytes, *, keep_empty: bool = False) -> None:
    """With the links and copies that it names. An empty one tells that nothing was lost."""
    with contextlib.suppress(OSError):
        if keep_empty:
            with view.opened(log, os.O_WRONLY | os.O_TRUNC) as fd:
                os.fsync(fd)
        for path, _ in view.entries(os.path.dirname(log)):
            if path.startswith(log + b".") or (path == log and not keep_empty):
                view.remove_tree(path)
