"""A request, with the job and the seams that carrying it out takes."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from reprise_agent.criu.invocation import Toolkit
from reprise_agent.criu.program import criu_of
from reprise_agent.files.undo.stretches import Stretches
from reprise_agent.gpu.steps import Gpus
from reprise_agent.group.coordinator import Coordinator, Solo
from reprise_agent.group.peers import Group
from reprise_agent.history.history import History
from reprise_agent.image.reader import Reader
from reprise_agent.job import Job
from reprise_agent.journal import Journal
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import Entry
from reprise_agent.sandbox.selection import sandbox_of
from reprise_agent.worker.pacing import bytes_paced, pacing
from reprise_agent.worker.storage import mailbox_of, open_catalog, open_history
from reprise_core.linux.processes import Process
from reprise_proto.v1.agent_pb2 import Event
from reprise_proto.v1.worker_pb2 import Outcome, WorkerRequest

_PROGRESS_SECONDS = 1.0


class Task:
    def __init__(
        self, request: WorkerRequest, descriptors: Mapping[str, int], agent: socket.socket
    ) -> None:
        self.request = request
        self.descriptors = descriptors
        self.job = job = Job(request.run, Journal(Path(request.folder)))
        self.sandbox = sandbox_of(job, request)
        self.peers: Coordinator = (
            Group(job, request, self.sandbox, partial(mailbox_of, request), self.phase)
            if job.run.request.HasField("group")
            else Solo()
        )
        spool = Path(os.fsdecode(request.storage.spool)) if request.gpu_custom_storage else None
        self.gpus = gpus_of(
            job.shim, job.user, request.cuda_checkpoint, request.gpu_memory_headroom, spool
        )
        self.toolkit = Toolkit(
            criu_of(request), Path(request.criu_folder), self.sandbox.criu_workdir
        )
        self.outcome = Outcome(operation_id=request.operation_id, thawed=request.HasField("thaw"))
        self.outcome.tried = request.HasField("trial")
        self.lifetime = contextlib.ExitStack()
        self.expected_bytes = 0
        self.check_wanted: Callable[[], None] = lambda: None
        """Called now and then while bytes move, and may raise."""
        self._agent = agent
        self._reported = time.monotonic()

    @cached_property
    def history(self) -> History:
        paced = self.lifetime.enter_context(pacing(self.request))
        return open_history(self.request, open_catalog(self.request, paced))

    def open_checkpoint(self, sequence: int) -> Reader:
        """This node's part of it."""
        return self.history.open_checkpoint(sequence, self.job.part)

    @cached_property
    def stretches(self) -> Stretches:
        """Never paced, since the job may be frozen while they are written."""
        folder = open_history(self.request, open_catalog(self.request)).folder
        return Stretches(folder, self.job.part)

    def journal_gpus(self, undo: str) -> None:
        self.job.journal.save_undo("gpu", undo)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._report(Event(kind=Event.KIND_PHASE, text=name))
        started = time.monotonic()
        yield
        self.outcome.phases.add(name=name, seconds=time.monotonic() - started)

    def moved(self, total: int) -> int:
        """Returns a count that also grows while the pacer lets only a trickle through."""
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self.check_wanted()
            done = max(total, bytes_paced())  # `total` moves in blocks, which can take long.
            whole = max(done, self.expected_bytes)
            self._report(Event(kind=Event.KIND_PROGRESS, bytes=done, total_bytes=whole))
        return total + bytes_paced()

    def _report(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # The work goes on without the agent.
            self._agent.send(event.SerializeToString(), socket.MSG_DONTWAIT)


def gpus_of(
    shim: Process | None,
    user: User,
    program: str,
    may_raise_memory: bool,
    spool: Path | None = None,
) -> Gpus:
    """The GPUs as the shim's user finds them in the shim's cgroups, or with none in ours."""

    def spawn(argv: Sequence[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        with Entry(user) as entry:
            if shim:
                entry.join_cgroups(shim)
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            return entry.spawn(argv, env, (), **pipes)

    return Gpus(spawn, Path(program) if program else None, may_raise_memory, spool=spool)
