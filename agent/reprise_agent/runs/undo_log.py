"""The agent's part in a run's undo log: offering one, hearing its recorder, and dropping it."""

import contextlib
import math
import os
import time

from reprise_agent.files.undo.recording import hear
from reprise_agent.files.undo.stretches import Stretches, home_of
from reprise_agent.files.undo.table import table_of
from reprise_agent.files.view import shown, view_of
from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.image.folder import job_prefix
from reprise_agent.job import Job
from reprise_agent.journal import Journal
from reprise_agent.linux.credentials import User
from reprise_agent.runs.node import Node
from reprise_agent.runs.run import Run
from reprise_agent.sandbox.selection import sandbox_of
from reprise_core.linux.native import UNDO_LIBRARY
from reprise_proto.errors import RepriseError
from reprise_proto.v1 import worker_pb2

_POLL_SECONDS, _POLL_UNLOGGED_SECONDS = 0.1, 0.5
"""The job waits for this once on each file system but the store's."""


def offer(entry: worker_pb2.Run, journal: Journal, node: Node) -> None:
    """In the answer to its registration."""
    job = Job(entry, journal)
    if UNDO_LIBRARY.exists():
        offered = job.run.response.undo_log
        offered.SetInParent()
        offered.shared_scratch.extend(sorted(sandbox_of(job, node.site()).scratch([]).shared))
        if job.run.response.rootless:  # CRIU could not save a memory file.
            offered.table_file = bytes(job.journal.folder / "table")


def listen(run: Run) -> float:
    """For as long as the job runs. Returns when to try again."""
    with contextlib.suppress(RepriseError, OSError), table_of(run.init, run.user) as table:
        if not table:
            return math.inf
        prune(run)  # What the run before could not.
        while run.running:
            if table.report() and (gap := hear(run.job, table, _stretches(run))):
                run.say(gap)
            time.sleep(_POLL_SECONDS if table.is_logging else _POLL_UNLOGGED_SECONDS)
    return _POLL_UNLOGGED_SECONDS


def note_failed_syncs(run: Run) -> None:
    """Or the next restore would take what became of those files for another's doing."""
    if inodes := {failed.inode for failed in run.journal.failed_syncs()}:
        with contextlib.suppress(RepriseError, OSError):
            stretches = _stretches(run)
            for stretch in (
                stretches.load(*key) for key in stretches.listed() if key[1] == run.part
            ):
                stretch.unsynced.extend(inodes.difference(stretch.unsynced))
                stretches.save(stretch)


def prune(run: Run) -> None:
    """The next time finds what is left. Once its shim is gone, a pod's volumes are out of reach."""
    if run.shim.alive() or not run.entry.HasField("container"):
        pid = run.shim.pid if run.shim.alive() else os.getpid()
        with contextlib.suppress(RepriseError, OSError), view_of(pid, run.user) as view:
            _stretches(run).prune(view)


def prune_stored(user: User, history: History) -> None:
    with contextlib.suppress(RepriseError, OSError), view_of(os.getpid(), user) as view:
        if _is_in_reach(history):
            Stretches(history.folder).prune(view)


def remove(catalog: Catalog, store: str, user: User, name: str) -> None:
    """Its logs, and what was undone."""
    with view_of(os.getpid(), user) as view:
        with contextlib.suppress(RepriseError, OSError):
            if (history := catalog.open(name)) and _is_in_reach(history, even_if_running=True):
                Stretches(history.folder).remove_all(view)
        if home := home_of(store, job_prefix(user.uid, name)):
            try:
                view.remove_tree(home)
            except OSError as error:
                raise RepriseError(f"cannot remove {shown(home)}: {error.strerror}.") from None


def _is_in_reach(history: History, *, even_if_running: bool = False) -> bool:
    record = history.read(lambda _: None)
    idle = record and (even_if_running or record.state != record.RUNNING)
    return bool(record and idle and not record.job.container)


def _stretches(run: Run) -> Stretches:
    return Stretches(run.claim.folder, run.part)
