"""Writing the bulk of memory into a job that CRIU has rebuilt and holds."""

import os

from reprise_agent.criu.bulk import Bulk, Target
from reprise_agent.image.reader import Reader
from reprise_agent.image.scatter import scatter
from reprise_agent.linux.pinning import by_inner_pid, confirm, pinned
from reprise_agent.store.protocol import address_of
from reprise_agent.worker.task import Task
from reprise_core.linux import syscalls
from reprise_core.linux.processes import Process
from reprise_proto.errors import Cause, RepriseError

_MOST_CORES = 32
_THREADS_PER_CORE = 2
"""One waits for the store while the other works."""


def fill(task: Task, reader: Reader, bulk: Bulk, init: Process) -> None:
    if not bulk.size:
        return
    known, cpus = by_inner_pid(init), os.sched_getaffinity(task.job.shim.pid)
    count = _THREADS_PER_CORE * min(len(cpus), task.request.storage.restore_cores or _MOST_CORES)
    fed = sum(map(reader.size, reader.names())) - bulk.size

    def put(targets: list[Target], data: memoryview) -> None:
        source = address_of(data)
        for pid, address, size in targets:
            syscalls.write_memory(known[pid].pid, address, source, size)
            source += size

    with pinned([*known.values()]):
        try:
            scatter(reader, bulk.pieces(), put, cpus, count, lambda done: task.moved(fed + done))
        except (OSError, KeyError) as error:
            confirm(*known.values())
            raise RepriseError(
                f"the job's memory could not be put back: {error}.",
                "Give it as much memory as it had.",
                Cause.RESOURCE_EXHAUSTED,
            ) from None
