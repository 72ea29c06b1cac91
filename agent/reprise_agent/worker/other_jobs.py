"""What is known of the time between a checkpoint and now: of the job, and of its user's others."""

import bisect
import contextlib
import os
from functools import cached_property
from pathlib import Path

from reprise_agent.files.other_writers import find_other_writers
from reprise_agent.files.rollback import LastRun, saved_files
from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.image.keys import RootKey
from reprise_agent.worker.storage import store_of
from reprise_agent.worker.task import Task
from reprise_proto.errors import RepriseError
from reprise_proto.v1.image_pb2 import Manifest
from reprise_proto.v1.record_pb2 import JobRecord

_MOST_RECORDS, _MOST_CHECKPOINTS = 64, 4
"""An array's tasks are alike, and are often all restored at once."""
_BETWEEN_NODES = 2.0
"""Seconds by which the clocks of two nodes may differ."""
_LAST_CLOSE = 0.05
"""A process that has been killed may still be closing its files."""


def last_run(task: Task, manifest: Manifest) -> LastRun:
    told, may_have_run = task.run.request.process, task.journal.may_have_run()
    # A part that missed the news of a stop has run on.
    stopped = told.was_stopped and not (may_have_run or task.run.request.HasField("group"))
    if stopped and manifest.sequence == task.run.checkpoints[0].sequence:
        return LastRun(ran_on=False)
    frozen = manifest.created - sum(phase.seconds for phase in manifest.parts[0].phases)
    moved = task.run.response.scheduling.former_node != os.uname().nodename
    ended_by = told.ran_until and told.ran_until + (_BETWEEN_NODES if moved else _LAST_CLOSE)
    return LastRun(True, 0 if may_have_run else ended_by, _OtherJobs(task, frozen))


class _OtherJobs:
    """The user's other processes on this node, and their other jobs that have run since."""

    def __init__(self, task: Task, since: float) -> None:
        self._task = task
        self._since = since

    def shares_folder(self) -> bool:
        return any(map(self._is_beside, (record for _, record in self._jobs)))

    def writes(self, path: bytes) -> bool:
        return path in self._written

    @cached_property
    def _written(self) -> set[bytes]:
        written = find_other_writers(self._task.user.uid, self._task.shim.pid, []).written
        saved = [(history, record) for history, record in self._jobs if record.checkpoints]
        saved.sort(key=lambda job: not self._is_beside(job[1]))
        for history, record in saved[:_MOST_CHECKPOINTS]:
            with (
                contextlib.suppress(RepriseError),
                history.open_checkpoint(record.checkpoints[0].sequence) as reader,
            ):
                written |= {output.path for output in reader.manifest.parts[0].process.outputs}
                written |= {f.path for f in saved_files(reader).files if f.at_end and not f.local}
        return written

    @cached_property
    def _jobs(self) -> list[tuple[History, JobRecord]]:
        """Among those whose names are next to its own."""
        task, jobs = self._task, []
        key = RootKey.load(Path(task.order.key_file))
        catalog = Catalog(store_of(task.order), key, task.user.uid)
        names = [name for name in catalog.names() if name != task.name]
        first = max(0, bisect.bisect(names, task.name) - _MOST_RECORDS // 2)
        for name in names[first:][:_MOST_RECORDS]:
            with contextlib.suppress(RepriseError):  # A job that cannot be read tells nothing.
                if not (history := catalog.open(name)):
                    continue
                record = history.read(lambda _: None)
                if record and history.last_alive(record) > self._since:
                    jobs.append((history, record))
        return jobs

    def _is_beside(self, record: JobRecord) -> bool:
        return record.job.directory == self._directory

    @cached_property
    def _directory(self) -> bytes:
        own = self._task.history.read(lambda _: None)
        return own.job.directory if own else b""
