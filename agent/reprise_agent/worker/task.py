"""An order, with all that carrying it out takes."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from reprise_agent.criu.invocation import Toolkit
from reprise_agent.criu.program import Criu
from reprise_agent.gpu.steps import Gpus
from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.image.keys import RootKey
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import Entry
from reprise_agent.linux.processes import Process
from reprise_agent.pacing.paced import Paced
from reprise_agent.store.location import open_store
from reprise_agent.worker.journal import Journal, process_of, user_of
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import Event
from reprise_proto.v1.worker_pb2 import Order, Outcome

_PROGRESS_SECONDS = 1.0


class Task:
    def __init__(self, order: Order, descriptors: Mapping[str, int], agent: socket.socket) -> None:
        self.order = order
        self.run = order.run
        self.name = order.run.request.job.name
        self.descriptors = descriptors
        self.user = user_of(order.run)
        self.shim = process_of(order.run.shim)
        self.init = process_of(order.run.init)
        self.journal = Journal(Path(order.folder))
        self.outcome = Outcome(operation_id=order.operation_id)
        command = tuple(order.criu_command)
        criu = Criu(command, Path(command[-1]), tuple(order.criu_version))
        self.toolkit = Toolkit(criu, Path(order.criu_folder))
        self.gpus = gpus_of(self.shim, self.user, order.cuda_checkpoint, order.gpu_memory_headroom)
        self._agent = agent
        self._reported = time.monotonic()

    @cached_property
    def history(self) -> History:
        store = open_store(self.run.request.job.store, self.user)
        if rate := self.run.request.policy.max_bandwidth:
            store = Paced(store, rate)
        key = RootKey.load(Path(self.order.key_file))
        history = Catalog(store, key, self.user.uid).open(self.name)
        if history is None:
            raise RepriseError(
                f'"{self.name}" is no longer in the store {store.location}.',
                "Check that its file system is mounted.",
                Cause.NOT_FOUND,
            )
        return history

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._report(Event(kind=Event.KIND_PHASE, text=name))
        started = time.monotonic()
        yield
        self.outcome.phases.add(name=name, seconds=time.monotonic() - started)

    def moved(self, total: int) -> None:
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self._report(Event(kind=Event.KIND_PROGRESS, bytes=total))

    def _report(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # The work goes on without the agent.
            self._agent.send(event.SerializeToString(), socket.MSG_DONTWAIT)


def gpus_of(shim: Process, user: User, program: str, may_raise_memory: bool) -> Gpus:
    """The GPUs as the shim's user finds them in the shim's cgroups."""

    def spawn(argv: Sequence[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        with Entry(user) as entry:
            entry.join_cgroups(shim)
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            return entry.spawn(argv, env, (), **pipes)

    return Gpus(spawn, Path(program) if program else None, may_raise_memory)
