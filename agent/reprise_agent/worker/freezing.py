"""Freezing a job's CUDA processes while the driver copies, as gently as a dump does."""

import contextlib
from collections.abc import Iterator, Sequence, Set

from reprise_agent.criu import plugins
from reprise_agent.files.undo.recording import gate_closed
from reprise_agent.files.undo.table import table_of
from reprise_agent.gpu.copying import Freeze
from reprise_agent.job import Job
from reprise_agent.linux.freezer import Frozen, frozen
from reprise_core.linux.processes import Process


def freezer(job: Job, init: Process) -> Freeze:
    @contextlib.contextmanager
    def freeze(pids: Sequence[int], spared: Set[int]) -> Iterator[Frozen]:
        with contextlib.ExitStack() as stack:
            # A thread that was frozen in a change to a file would hold up the job's others.
            with table_of(init, job.user) as table, gate_closed(job.journal, table):
                threads = stack.enter_context(frozen(pids, spared, plugins.repeat_waits))
            yield threads

    return freeze
