"""Beginning a stretch of the log at each checkpoint and restore, and hearing from its recorder."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from reprise_agent.files.folders import Folders
from reprise_agent.files.places import Places, inside
from reprise_agent.files.undo.stretches import Stretches
from reprise_agent.files.undo.table import Table, table_of
from reprise_agent.files.undo.undoing import ACCEPT
from reprise_agent.files.view import View, shown, view_of
from reprise_agent.job import Job
from reprise_agent.journal import Journal
from reprise_core.linux import maps, processes
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.problems import printable
from reprise_proto.v1.process_pb2 import ProcessState
from reprise_proto.v1.undo_pb2 import Stretch

GATE = "gate"
"""The journal's name for it."""

_IN_FLIGHT_SECONDS = 2.0
"""A process that was killed in a call is never counted out. One that is slower reports a gap."""
_LOCKED_SECONDS = 20.0
_MOST_LEFT = 200


def new_stretch(
    view: View, stretches: Stretches, sequence: int, left_behind: list[bytes] | None = None
) -> Stretch:
    """With an empty log wherever the last had one, so that the job need not wait to begin it."""
    name = f"{sequence:08}-{stretches.part}-{os.urandom(6).hex()}"
    stretch = Stretch(sequence=sequence, part=stretches.part, log=name)
    folders = [Stretch.Folder()] if stretches.has_home(view) else []
    earlier = [key for key in stretches.listed() if key[1] == stretches.part and key[0] <= sequence]
    last = Stretch()
    for key in earlier[-1:]:
        with contextlib.suppress(RepriseError):
            last = stretches.load(*key)
    folders += [folder for folder in last.folders if folder.path]
    stretch.left_behind.extend(
        (last.left_behind if left_behind is None else left_behind)[-_MOST_LEFT:]
    )
    for folder in folders:
        path = folder.path or stretches.home
        with contextlib.suppress(OSError):  # The recorder tries again, if the job needs it.
            if not folder.path:
                view.make_folders(path)
            with view.opened(os.path.join(path, name.encode()), os.O_WRONLY | os.O_CREAT):
                stretch.folders.append(folder)
            with view.opened_folder(path) as fd:
                os.fsync(fd)
    stretches.save(stretch)
    if last.sequence == sequence:
        stretches.drop_logs(view, last)
    return stretch


def begin(
    table: Table, stretches: Stretches, stretch: Stretch, places: Places, pids: list[int]
) -> None:
    """While the job, whose init is the first of `pids`, is frozen."""
    if table.is_locked:
        raise Again("the job was writing its undo log as it was frozen.", cause=Cause.ABORTED)
    known = stretches.folders(stretch)
    texts = {
        "key": stretches.key(stretch.log.encode()),
        "name": stretch.log.encode(),
        "job": stretches.job,
    }
    texts["home"] = stretches.home if stretches.home in known else b""
    table.begin(stretch.sequence, texts, {"known": known, "ignored": list(places.unlogged)})
    for pid in unseen(table, pids)[:1]:
        stretch.gap = printable(
            f"{processes.describe(pid)} bypasses the C library, and only a site agent can follow it"
        )
        stretches.save(stretch)
        table.raise_gap(stretch.sequence, stretch.gap.encode())


def unseen(table: Table, pids: list[int]) -> list[int]:
    """The processes whose changes nothing records, by the kernel's word: they lack the table."""
    if table.filtered:
        return []
    tables = ({r.inode for r in maps.regions_of_all([pid])} for pid in pids[1:])
    pairs = zip(pids[1:], tables, strict=True)
    return [pid for pid, mapped in pairs if mapped and table.status.st_ino not in mapped]


@contextlib.contextmanager
def gate_closed(journal: Journal, table: Table | None) -> Iterator[None]:
    """Inside, the job begins no change to a file, and has none under way."""
    began = time.monotonic()
    try:
        if table:
            journal.save_undo(GATE, "closed")
            table.set_gate(True)
        while table and (waited := time.monotonic() - began) < _LOCKED_SECONDS:
            in_flight = table.has_changes_in_flight and waited < _IN_FLIGHT_SECONDS
            if not (table.is_locked or in_flight):
                break
            time.sleep(0.001)
        yield
    finally:
        if table:
            table.set_gate(False)
            journal.save_undo(GATE, "")


class Recording:
    """A job's log at one try at a checkpoint. For a job without one it does nothing."""

    def __init__(
        self, table: Table | None, folders: list[bytes], begin: Callable[[], None]
    ) -> None:
        self.table = table
        self.folders = folders
        self._begin = begin

    def unlink_kept(self, view: View, written: Iterable[bytes]) -> None:
        """The job writes to these files, which it has removed, and the next stretch will not see
        that. So the links to them that the log has kept become copies.
        """
        inodes = {status.st_ino for status in map(view.status, written) if status}
        for folder in self.folders if inodes else ():
            for path, status in view.entries(folder):
                if status.st_ino in inodes:
                    view.do(shutil.copy2, view.at(path), draft := view.at(path + b".draft"))
                    view.do(os.rename, draft, view.at(path))

    def begin(self) -> None:
        """The new stretch, once the job is frozen and its output is written."""
        self._begin()
        if self.table:  # Even if this worker dies now.
            self.table.set_gate(False)


@contextlib.contextmanager
def recording(
    job: Job, folders: Folders, stretches: Stretches, sequence: int, state: ProcessState
) -> Iterator[Recording]:
    with table_of(job.init, job.user) as table, view_of(job.init.pid, job.user) as view:
        if not table:
            yield Recording(None, [], lambda: None)
            return
        state.logged, state.trapped = True, table.filtered
        stretch = new_stretch(view, stretches, sequence)

        def begin_it() -> None:
            places = folders.places(view, pids := job.init.tree(), None)
            begin(table, stretches, stretch, places, pids)

        yield Recording(table, stretches.folders(stretch), begin_it)


@contextlib.contextmanager
def hearing(job: Job, table: Table, stretches: Stretches, gaps: list[str]) -> Iterator[None]:
    """For a job that runs before its restore is over, and so before the agent listens."""
    over = threading.Event()

    def listen() -> None:
        while not over.wait(0.02):
            with contextlib.suppress(RepriseError):
                gaps.extend(filter(None, [hear(job, table, stretches)]))

    (listener := threading.Thread(target=listen, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        listener.join()


def hear(job: Job, table: Table, stretches: Stretches) -> str:
    """Puts what the recorder reports into the store, and lets it go on. Returns what to say."""
    if not (report := table.report()):
        return ""
    gap = printable(shown(report.text)) if report.is_gap else ""
    if (report.sequence, job.part) in stretches.listed():
        stretch = stretches.load(report.sequence, job.part)
        if gap:
            stretch.gap = stretch.gap or gap
        elif stretches.is_folder(report.text) and report.text not in stretches.folders(stretch):
            stretch.folders.add(path=report.text, local=inside(report.text, table.watched))
        stretches.save(stretch)
    table.acknowledge(report)
    return gap and (
        f'a change of "{job.name}" to its files cannot be undone: {gap}.\n'
        f"After a crash before its next checkpoint, it continues only with {ACCEPT}."
    )
