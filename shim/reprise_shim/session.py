"""One run, from the shim's side: begin the job, stand in for it, and report its end."""

import contextlib
import os
import select
import signal
import struct
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from reprise_proto import summaries
from reprise_proto.client import Unreachable
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration
from reprise_proto.v1 import agent_pb2 as api
from reprise_shim import launch
from reprise_shim.connection import Connection
from reprise_shim.scheduler import Scheduler
from reprise_shim.signals import INTERRUPTIONS, Signals, order_for_init
from reprise_shim.streams import Streams
from reprise_shim.voice import Voice

_WAIT_STATUS = struct.Struct("i")
_LAST_WORDS_SECONDS = 2


@dataclass(frozen=True)
class Surroundings:
    agent: Connection
    scheduler: Scheduler
    signals: Signals
    say: Voice


class Session:
    def __init__(self, around: Surroundings, request: api.RegisterRequest) -> None:
        self._around = around
        self._agent = around.agent
        self._request = request
        self._id = request.run_id = str(uuid.uuid4())
        self._init: int | None = None
        self._interrupted = False
        self._over = threading.Event()
        self._listener = _background(self._listen)
        self._eviction: threading.Thread | None = None

    def register(self) -> api.RegisterResponse:
        return self._agent.call(self._agent.stub.Register, self._request)

    def start(self, streams: Streams, *, rootless: bool, io_uring: bool) -> None:
        self._around.signals.catch_all()
        command = list(map(os.fsdecode, self._request.description.command))
        self._init = launch.start_init(
            command, streams.for_job, rootless=rootless, io_uring=io_uring
        )
        streams.begin()
        if not os.read(streams.status, 1):
            os.waitpid(self._init, 0)
            raise RepriseError(
                "the job could not be started.", "`reprise doctor` checks this node."
            )
        attach = api.AttachRequest(run_id=self._id, init_pid=self._init)
        self._agent.call(self._agent.stub.Attach, attach)
        self._around.say("", "started", name=self._request.job.name)

    def restore(self, streams: Streams) -> None:
        self._around.signals.catch_own()
        request = api.RestoreRequest(run_id=self._id, operation_id=str(uuid.uuid4()))
        try:
            restored = self._agent.call(self._agent.stub.Restore, request, streams.named())
        finally:
            _follow_outputs()
        self._around.signals.catch_all()
        for notice in restored.notices:
            self._around.say(notice)
        age = format_duration(max(1, round(time.time() - restored.checkpoint.created)))
        self._around.say(
            f'continuing "{self._request.job.name}" from checkpoint '
            f"{restored.checkpoint.sequence}, taken {age} ago.",
            "continued",
            name=self._request.job.name,
            checkpoint=summaries.as_json(restored.checkpoint),
        )
        streams.begin(restored.input_ended)

    def stand_in(self, streams: Streams) -> int:
        """Until the job is gone. Returns its status as a shell would."""
        _background(self._report_deadlines)
        events = select.poll()
        events.register(streams.status, select.POLLIN)
        events.register(self._around.signals.fd, select.POLLIN)
        while streams.status not in dict(events.poll()):
            for number in self._around.signals.take():
                self._signalled(number, streams)
        self._over.set()
        told = os.read(streams.status, _WAIT_STATUS.size)
        own = os.waitpid(self._init, 0)[1] if self._init else signal.SIGKILL
        code = os.waitstatus_to_exitcode(_WAIT_STATUS.unpack(told)[0] if told else own)
        # A wrapper script passes on, as 128+N, the signal that killed its child.
        self._interrupted = (
            code < 0 or code - 128 in INTERRUPTIONS or (self._interrupted and code > 0)
        )
        self._around.signals.release_terminal()
        return 128 - code if code < 0 else code

    def release(self, status: int | None) -> api.ReleaseResponse:
        self._over.set()
        request = api.ReleaseRequest(
            run_id=self._id, exit_status=status, interrupted=self._interrupted
        )
        return self._agent.call(self._agent.stub.Release, request)

    def close(self) -> None:
        """Lets the agent's last notices through."""
        self._over.set()
        self._listener.join(_LAST_WORDS_SECONDS)

    def _signalled(self, number: int, streams: Streams) -> None:
        if number != signal.SIGTERM:
            self._pass_on(number, streams)
        elif not (self._eviction and self._eviction.is_alive()):
            self._eviction = _background(lambda: self._evict(streams))
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    def _pass_on(self, number: int, streams: Streams) -> None:
        self._interrupted |= number in INTERRUPTIONS
        if not self._over.is_set():
            with contextlib.suppress(BrokenPipeError):
                os.write(streams.control, order_for_init(number))

    def _evict(self, streams: Streams) -> None:
        with contextlib.suppress(RepriseError):  # In doubt, a checkpoint does no harm.
            if self._around.scheduler.cancelled():
                self._pass_on(signal.SIGTERM, streams)
                return
        request = api.CheckpointRequest(
            job=self._request.job,
            operation_id=str(uuid.uuid4()),
            stop=True,
            evicted=True,
            this_node_only=True,
        )
        try:
            self._agent.call(self._agent.stub.Checkpoint, request)
        except RepriseError as error:
            if not self._over.is_set() and error.cause is not Cause.ABORTED:
                self._around.say(
                    f'"{self._request.job.name}" could not be checkpointed: {error}\n'
                    "The job is still running.",
                    "not-stopped",
                )

    def _report_deadlines(self) -> None:
        scheduler, complained = self._around.scheduler, False
        while not self._over.is_set():
            try:
                left = scheduler.seconds_left()
                request = api.SetDeadlineRequest(run_id=self._id, seconds_left=left)
                self._agent.client.call(self._agent.stub.SetDeadline, request)
            except Unreachable:
                self._over.wait(1)
                continue
            except RepriseError as error:
                if not complained and not self._over.is_set():
                    self._around.say(f"cannot learn the job's deadline: {error}")
                complained = True
            self._over.wait(scheduler.poll_seconds)

    def _listen(self) -> None:
        heard = 0.0
        while True:
            with contextlib.suppress(RepriseError, ValueError):  # The latter: the channel closed.
                for event in self._agent.client.events(api.EventsRequest(run_id=self._id)):
                    if event.kind == api.Event.KIND_NOTICE and event.time > heard:
                        heard = event.time
                        self._around.say(event.text)
                return
            if self._over.wait(0.5):
                return
            with contextlib.suppress(RepriseError):
                self._agent.revive()


def _follow_outputs() -> None:
    """A restore may put earlier output in front of the place that we share with our shell."""
    for fd in (1, 2):
        with contextlib.suppress(OSError):  # Not a file.
            os.lseek(fd, 0, os.SEEK_END)


def _background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
