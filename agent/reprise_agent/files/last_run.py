"""What is known of the time between a checkpoint and the end of the run that followed it."""

import os
import time
from dataclasses import dataclass

from reprise_agent.files.view import View
from reprise_agent.job import Job

BETWEEN_NODES = 2.0
"""Seconds by which the clocks of two nodes may differ."""
_LAST_CLOSE = 0.05
"""A process that has been killed may still be closing its files."""


@dataclass(frozen=True)
class LastRun:
    ran_on: bool
    """It may have written after this checkpoint."""
    ended_by: float = 0
    """By this node's clock. 0 if it may be running still."""

    def ended_before(self, view: View, path: bytes, stamp_ns: int) -> bool:
        """Whether the run was surely over at that time of the file's."""
        status, ended_ns = view.status(path) if self.ended_by else None, int(1e9 * self.ended_by)
        return bool(status and view.skew(path, status.st_dev).is_after(stamp_ns, ended_ns))


def last_run(job: Job, sequence: int, stops_at_once: bool) -> LastRun:
    told, may_have_run = job.run.request.process, job.journal.may_have_run()
    stopped = told.was_stopped and stops_at_once and not may_have_run
    if stopped and sequence == job.run.checkpoints[0].sequence:
        return LastRun(ran_on=False)
    moved = job.run.response.scheduling.former_node != os.uname().nodename
    ended_by = time.time() if may_have_run or not told.ran_until else told.ran_until
    return LastRun(True, ended_by + (BETWEEN_NODES if moved else _LAST_CLOSE))
