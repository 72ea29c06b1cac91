"""Writing the bulk of memory into a job that CRIU has rebuilt."""

import bisect
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from reprise_agent.criu.bulk import Bulk, Target
from reprise_agent.gpu.errors import RetryRestore
from reprise_agent.gpu.staging import pages_in_use
from reprise_agent.image.chunks import Chunk
from reprise_agent.image.reader import Reader
from reprise_agent.image.scatter import scatter
from reprise_agent.linux.pinning import by_inner_pid, confirm, pinned
from reprise_agent.store.protocol import address_of
from reprise_agent.worker.task import Task
from reprise_core.linux import syscalls
from reprise_core.linux.processes import GONE, Process
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.gpu_pb2 import GpuState

_MOST_CORES = 8
"""With more, a restore was seen to slow down: see docs/performance.md."""
_THREADS_PER_CORE = 2
"""One waits for the store while the other works."""


class Filling:
    """The `staged` memory, which only the driver reads, is left for when it is about to."""

    def __init__(
        self, task: Task, reader: Reader, bulk: Bulk, staged: Iterable[GpuState.Staged]
    ) -> None:
        self._task, self._reader, self._bulk = task, reader, bulk
        self._known: dict[int, Process] = {}
        self._staged: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for each in staged:
            self._staged[each.pid].append((each.start, each.end))
        self._pages_in_use: dict[int, int] = {}
        exported = sum(each.size for each in reader.manifest.parts[0].gpu.exported)
        self._done = sum(map(reader.size, reader.names())) - bulk.size - exported

    def fill(self, init: Process) -> None:
        """While CRIU holds the job."""
        if not self._bulk.size:
            return
        self._known = known = by_inner_pid(init)
        with pinned([*known.values()]):
            self._write(each for each in self._bulk.pieces() if not self._is_staged(each[1]))
            for pid in self._staged.keys() & known.keys():
                self._pages_in_use[pid] = pages_in_use(known[pid].pid, self._staged[pid])

    def fill_staged(self, pid: int, *, frozen: bool) -> None:
        if pid not in self._pages_in_use:
            return
        if not (frozen and self._is_untouched(pid)):
            raise RetryRestore(f"pid {pid} did not wait for the copy of its GPU memory.")
        self._write(each for each in self._bulk.pieces(pid) if self._is_staged(each[1]))

    def read(self, name: str) -> Iterator[memoryview]:
        for view in self._reader.read(name):
            self._done += len(view)
            self._task.moved(self._done)
            yield view

    def _is_staged(self, targets: list[Target]) -> bool:
        if not (ranges := self._staged.get(targets[0].pid)):
            return False
        start, end = ranges[bisect.bisect(ranges, (targets[0].address + 1,)) - 1]
        return all(start <= address <= end - size for _, address, size in targets)

    def _is_untouched(self, pid: int) -> bool:
        process = self._known[pid]
        try:
            now = pages_in_use(process.pid, self._staged[pid])
        except GONE:
            return False
        return now == self._pages_in_use[pid] and process.alive()

    def _write(self, pieces: Iterable[tuple[Chunk, list[Target]]]) -> None:
        task, pids = self._task, {pid: process.pid for pid, process in self._known.items()}
        cpus = os.sched_getaffinity(task.job.shim.pid)
        cores = min(len(cpus), task.request.storage.restore_cores or _MOST_CORES)

        def put(targets: list[Target], data: memoryview) -> None:
            source = address_of(data)
            for pid, address, size in targets:
                syscalls.write_memory(pids[pid], address, source, size)
                source += size

        def report(done: int) -> None:
            task.moved(self._done + done)

        try:
            self._done += scatter(
                self._reader, pieces, put, cpus, _THREADS_PER_CORE * cores, report
            )
        except (OSError, KeyError) as error:
            confirm(*self._known.values())
            raise RepriseError(
                f"the job's memory could not be put back: {error}.",
                "Give it as much memory as it had.",
                Cause.RESOURCE_EXHAUSTED,
            ) from None
