"""A job's part on this node, as one operation finds it."""

import time

from reprise_agent.journal import Journal, process_of, user_of
from reprise_core.linux import processes
from reprise_proto.v1.apptainer_pb2 import JobContainer
from reprise_proto.v1.worker_pb2 import Run


class Job:
    def __init__(self, run: Run, journal: Journal) -> None:
        self.run = run
        self.journal = journal
        self.name = run.request.job.name
        self.part = run.request.group.index
        self.user = user_of(run)
        self.shim = process_of(run.shim)
        self.init = process_of(run.init)
        self.keeper = process_of(run.keeper)
        self.place = self.shim
        """Whose files and network it gets at a restore."""

    @property
    def author(self) -> str:
        """The same at each restore of this part, and no other's."""
        return f"{self.part}/{self.name}"

    def containers(self) -> list[JobContainer]:
        """Those that a process is in, or is about to enter."""
        if not (known := self.journal.containers()):
            return []
        pids = self.init.tree()
        roots, askers = set(map(processes.root, pids)), set(map(processes.inner_pid, pids))
        return [each for each in known if each.root in roots or each.asker in askers]

    @property
    def began_ns(self) -> int:
        """Of this run, as Unix time."""
        return int(1e9 * (time.time() - (time.monotonic() - self.run.registered)))
