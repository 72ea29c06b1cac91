"""An order, with all that carrying it out takes."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from reprise_agent.criu.invocation import Toolkit
from reprise_agent.criu.program import Criu
from reprise_agent.gpu.steps import Gpus
from reprise_agent.history.history import History
from reprise_agent.image.reader import Reader
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import Entry
from reprise_agent.worker.journal import Journal, process_of, user_of
from reprise_agent.worker.pacing import bytes_paced, pacing
from reprise_agent.worker.storage import open_history
from reprise_core.linux.processes import Process
from reprise_proto.v1.agent_pb2 import Event
from reprise_proto.v1.worker_pb2 import Order, Outcome

_PROGRESS_SECONDS = 1.0


class Task:
    def __init__(self, order: Order, descriptors: Mapping[str, int], agent: socket.socket) -> None:
        self.order = order
        self.run = order.run
        self.name = order.run.request.job.name
        self.author = f"{order.run.request.group.index}/{self.name}"
        self.descriptors = descriptors
        self.user = user_of(order.run)
        self.shim = process_of(order.run.shim)
        self.place = self.shim
        """Whose files and network a restored job gets."""
        self.init = process_of(order.run.init)
        self.journal = Journal(Path(order.folder))
        self.outcome = Outcome(operation_id=order.operation_id, thawed=order.HasField("thaw"))
        command = tuple(order.criu_command)
        criu = Criu(command, Path(command[-1]), tuple(order.criu_version))
        self.toolkit = Toolkit(criu, Path(order.criu_folder), self.journal.folder)
        self.gpus = gpus_of(self.shim, self.user, order.cuda_checkpoint, order.gpu_memory_headroom)
        self.lifetime = contextlib.ExitStack()
        self.expected_bytes = 0
        self.check_wanted: Callable[[], None] = lambda: None
        """Called now and then while bytes move, and may raise."""
        self._agent = agent
        self._reported = time.monotonic()

    @cached_property
    def history(self) -> History:
        return open_history(self.order, self.lifetime.enter_context(pacing(self.order)))

    def open_checkpoint(self, sequence: int) -> Reader:
        """This node's part of it."""
        return self.history.open_checkpoint(sequence, self.run.request.group.index)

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


def gpus_of(shim: Process | None, user: User, program: str, may_raise_memory: bool) -> Gpus:
    """The GPUs as the shim's user finds them in the shim's cgroups, or with none in ours."""

    def spawn(argv: Sequence[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        with Entry(user) as entry:
            if shim:
                entry.join_cgroups(shim)
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            return entry.spawn(argv, env, (), **pipes)

    return Gpus(spawn, Path(program) if program else None, may_raise_memory)
