"""What is known of the time between a checkpoint and now: of the job, and of its user's others."""

import bisect
import contextlib
import os
from functools import cached_property

from reprise_agent.files.other_writers import find_other_writers
from reprise_agent.files.rollback import LastRun, saved_files
from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.job import Job
from reprise_proto.errors import RepriseError
from reprise_proto.v1.image_pb2 import Manifest
from reprise_proto.v1.record_pb2 import JobRecord

_MOST_RECORDS, _MOST_CHECKPOINTS = 64, 4
"""An array's tasks are alike, and are often all restored at once."""
_BETWEEN_NODES = 2.0
"""Seconds by which the clocks of two nodes may differ."""
_LAST_CLOSE = 0.05
"""A process that has been killed may still be closing its files."""


def last_run(job: Job, manifest: Manifest, catalog: Catalog, stops_at_once: bool) -> LastRun:
    told, may_have_run = job.run.request.process, job.journal.may_have_run()
    stopped = told.was_stopped and stops_at_once and not may_have_run
    if stopped and manifest.sequence == job.run.checkpoints[0].sequence:
        return LastRun(ran_on=False)
    frozen = manifest.created - sum(phase.seconds for phase in manifest.parts[0].phases)
    moved = job.run.response.scheduling.former_node != os.uname().nodename
    ended_by = told.ran_until and told.ran_until + (_BETWEEN_NODES if moved else _LAST_CLOSE)
    return LastRun(True, 0 if may_have_run else ended_by, _OtherJobs(job, catalog, frozen))


class _OtherJobs:
    """The user's other processes on this node, and their other jobs that have run since."""

    def __init__(self, job: Job, catalog: Catalog, since: float) -> None:
        self._catalog = catalog
        self._job = job
        self._since = since

    def shares_folder(self) -> bool:
        return any(map(self._is_beside, (record for _, record in self._jobs)))

    def writes(self, path: bytes) -> bool:
        return path in self._written

    @cached_property
    def _written(self) -> set[bytes]:
        written = find_other_writers(self._job.user.uid, self._job.shim.pid, []).written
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
        job, catalog, jobs = self._job, self._catalog, []
        names = [name for name in catalog.names() if name != job.name]
        first = max(0, bisect.bisect(names, job.name) - _MOST_RECORDS // 2)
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
        history = self._catalog.open(self._job.name)
        own = history.read(lambda _: None) if history else None
        return own.job.directory if own else b""
