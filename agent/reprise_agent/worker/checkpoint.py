"""The checkpoint, top to bottom. Leaving any block, for any reason, lets the job run again."""

import contextlib
from collections.abc import Iterator
from functools import partial

from reprise_agent.criu.dump import dumped
from reprise_agent.criu.invocation import CriuFailed
from reprise_agent.fit.fingerprint import mapped_files, node_fingerprint
from reprise_agent.gpu.errors import RetryCheckpoint
from reprise_agent.image.writer import Writer
from reprise_agent.linux import processes
from reprise_agent.survey.obstacles import refuse_obstacles, refuse_strangers
from reprise_agent.worker import channels, init_program, outputs
from reprise_agent.worker.failures import explained
from reprise_agent.worker.identity import describe_tree
from reprise_agent.worker.journal import process_of
from reprise_agent.worker.storage import new_writer
from reprise_agent.worker.task import Task
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import ReleaseResponse
from reprise_proto.v1.image_pb2 import Part

_ARGUMENTS = ("--file-locks", "--ghost-limit=1G")


def checkpoint(task: Task) -> None:
    try:
        _checkpoint(task)
    except RetryCheckpoint:
        del task.outcome.phases[:]
        _checkpoint(task)


def _checkpoint(task: Task) -> None:
    task.expected_bytes = processes.resident_bytes(task.init.tree())
    refuse_obstacles(task.init, process_of(task.run.keeper), task.user)
    part = Part(fingerprint=node_fingerprint(task.toolkit.criu.version))
    part.predicted_seconds = task.order.checkpoint.predicted_seconds
    part.process.channels.extend(channels.describe(task.init))
    journal_gpu = partial(task.journal.save_undo, "gpu")
    devices = task.run.request.devices

    with new_writer(task.order, task.history) as writer:
        with task.gpus.suspended(task.init.tree, journal_gpu, task.phase, devices) as gpus:
            part.gpu.CopyFrom(gpus.state)
            arguments = [
                *channels.dump_arguments(part.process),
                *init_program.carry(task.init, task.user, writer, part.process),
                *gpus.criu_arguments,
            ]
            with _frozen(task, writer, arguments):
                _capture(task, writer, part)
                if task.journal.stop():
                    _commit(task, writer, part, task.journal.stop())
                    channels.take_input(task.init, part.process)
                    _end(task)
                    gpus.job_ended()
        journal_gpu("")
        if not task.outcome.HasField("checkpoint"):
            _commit(task, writer, part, task.order.checkpoint.reason)


@contextlib.contextmanager
def _frozen(task: Task, writer: Writer, arguments: list[str]) -> Iterator[None]:
    check = partial(refuse_strangers, task.init, process_of(task.run.keeper), task.user)
    sink = _Sink(task, writer)
    with contextlib.ExitStack() as stack:
        try:
            with task.phase("dump"):
                dump = dumped(
                    task.toolkit, task.init, task.user, [*_ARGUMENTS, *arguments], sink, check
                )
                stack.enter_context(dump)
        except CriuFailed as failure:
            if not task.init.alive():
                raise RepriseError("the job ended first.", cause=Cause.ABORTED) from None
            raise explained(task, failure) from None
        yield


def _capture(task: Task, writer: Writer, part: Part) -> None:
    """What CRIU leaves out, as it is at the moment of the image."""
    with task.phase("capture"):
        pids = task.init.tree()
        describe_tree(pids, part.process)
        part.fingerprint.mapped_files.extend(mapped_files(pids[1:], task.user))
        channels.capture_input(task.init, part.process)
        outputs.capture(task, writer, part.process)
        # A job that was killed in mid-dump may have left an image that only looks whole.
        if task.init.tree() != pids or not pids:
            raise RepriseError("the job ended first.", cause=Cause.ABORTED)


def _commit(task: Task, writer: Writer, part: Part, reason: str) -> None:
    part.phases.extend(task.outcome.phases)
    with task.phase("commit"):
        task.outcome.checkpoint.CopyFrom(writer.commit(part, reason))


def _end(task: Task) -> None:
    """The outcome comes first: whoever sees the job die will ask why."""
    task.outcome.ending = ReleaseResponse.ENDING_STOPPED
    task.journal.save_outcome(task.outcome)
    task.init.kill_tree()


class _Sink:
    def __init__(self, task: Task, writer: Writer) -> None:
        self._task = task
        self._writer = writer
        self.add_stream = writer.add_stream
        self.drain = writer.drain
        self.abandon = writer.close_pipes

    def progress(self) -> int:
        if self._writer.error:
            raise self._writer.error
        self._task.moved(self._writer.bytes_read)
        return self._writer.bytes_read
