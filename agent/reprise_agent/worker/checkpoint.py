"""The checkpoint, top to bottom. Leaving any block, for any reason, lets the job run again."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from reprise_agent.compat.fingerprint import mapped_files, node_fingerprint
from reprise_agent.criu import channels, plugins, sockets
from reprise_agent.criu.connections import Unsettled
from reprise_agent.criu.dump import CriuKilled, Dump, dumped
from reprise_agent.criu.images import FILES, Image
from reprise_agent.criu.invocation import CriuFailed
from reprise_agent.criu.tree import describe_tree, note_clocks
from reprise_agent.files import carry
from reprise_agent.files.copies import saved_files
from reprise_agent.files.undo.recording import Recording, gate_closed, recording
from reprise_agent.files.written import Written, written_by
from reprise_agent.gpu.cut import Exchange
from reprise_agent.gpu.errors import RetryCheckpoint, Wrecked
from reprise_agent.gpu.steps import uses_nccl
from reprise_agent.gpu.suspension import Suspension
from reprise_agent.image.writer import Writer
from reprise_agent.job import Job
from reprise_agent.linux import cgroups
from reprise_agent.preflight import watches
from reprise_agent.preflight.foreign_processes import find_foreign_processes
from reprise_agent.preflight.obstacles import find_obstacles
from reprise_agent.preflight.vforks import await_execs
from reprise_agent.worker.failures import ended_first, explained
from reprise_agent.worker.freezing import freezer
from reprise_agent.worker.storage import method_of
from reprise_agent.worker.task import Task
from reprise_core import portable
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.v1.agent_pb2 import ReleaseResponse
from reprise_proto.v1.criu_pb2 import File
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles

_PAUSES = (0.0, 0.1, 0.3, 1.0)
"""Before each try. A process that is starting, or connecting, can spoil one."""


def checkpoint(task: Task) -> None:
    # Of a job's parts only the one that began tries again, or they would never stop.
    for pause in _PAUSES[:1] if task.request.checkpoint.follows else _PAUSES:
        time.sleep(pause)
        del task.outcome.phases[:]
        try:
            with task.peers.round() as wanted, _diagnosed(task):
                return _checkpoint(task) if wanted else None
        except Again as error:
            failure = error
    raise failure


def _checkpoint(task: Task) -> None:
    job, peers, reason = task.job, task.peers, task.request.checkpoint.reason
    _refuse_unsafe(task)
    part, claim = _new_part(task), task.history.held(job.run.claim_id)
    exchange = peers.join_exchange() if uses_nccl(job.init.tree()) else None
    with (
        peers.new_writer(claim, method_of(task.request), reason) as writer,
        written_by(job) as written,
        recording(job, task.sandbox, task.stretches, writer.sequence, part.process) as log,
        contextlib.ExitStack() as rescue,
    ):
        commit = partial(_commit, task, writer, part, written)
        with _off_gpus(task, exchange) as gpus:
            part.gpu.CopyFrom(gpus.state)
            with (
                gate_closed(job.journal, log.table),
                peers.link_down(),
                _frozen(task, writer, part, gpus.criu_arguments) as dump,
            ):
                peers.barrier("frozen")  # Files that the parts share are now at rest.
                written.add(_capture(task, writer, part, dump, log), part.process.outputs)
                if stop := peers.agree(job.journal.stop()):
                    commit(stop)  # Durable, and only then
                    _end(task, part)
                    gpus.job_ended()
                else:
                    rescue.enter_context(_committing_if_wrecked(partial(commit, reason)))
        task.journal_gpus("")
        if not stop:
            commit(reason)  # The job runs again.


def _refuse_unsafe(task: Task) -> None:
    if not (pids := task.job.init.tree()):
        raise ended_first()
    if cgroups.is_frozen(task.job.init.pid):  # CRIU would wait for its own code to run there.
        raise RepriseError("the job is suspended.", "It can be saved once it has been resumed.")
    await_execs(task.job.init)
    _refuse_foreign_processes(task.job)
    carry.refuse_removed_scratch(task.job, task.sandbox)
    task.expected_bytes = processes.resident_bytes(pids)


@contextlib.contextmanager
def _diagnosed(task: Task) -> Iterator[None]:
    """Raises Again for what another moment may cure."""
    try:
        yield
    except (RetryCheckpoint, Unsettled) as error:
        raise Again.of(error) from None
    except CriuFailed as error:
        if isinstance(error, CriuKilled) and task.job.run.checkpoints:
            # The damage can be silent, so the job is not trusted even if it runs on.
            told = explained(task, error)
            raise Wrecked(told.what, told.cure, told.cause) from None
        if not task.job.init.alive():
            raise ended_first() from None
        obstacles = find_obstacles(task.job.init, task.job.keeper, task.job.user)
        failure = explained(task, error, obstacles)
        lasting = obstacles or error.cause is Cause.DEADLINE_EXCEEDED
        raise failure if lasting else Again.of(failure) from None


@contextlib.contextmanager
def _committing_if_wrecked(commit: Callable[[], None]) -> Iterator[None]:
    """The image is whole, so a job that cannot have its GPU back can continue from it."""
    try:
        yield
    except Wrecked:
        with contextlib.suppress(RepriseError):
            commit()
        raise


def _new_part(task: Task) -> Part:
    part = Part(fingerprint=node_fingerprint(task.toolkit.criu.version))
    if task.job.run.request.portable:
        portable.narrow(part.fingerprint)
    part.predicted_seconds = task.request.checkpoint.predicted_seconds
    part.process.channels.extend(channels.describe(task.job.init))
    return part


def _refuse_foreign_processes(job: Job) -> None:
    for foreign in find_foreign_processes(job.init, job.keeper, job.user):
        raise foreign


def _off_gpus(task: Task, exchange: Exchange | None) -> AbstractContextManager[Suspension]:
    job, devices = task.job, task.job.run.request.devices
    freeze = freezer(job, job.init)
    return task.gpus.suspended(
        job.init.tree, task.journal_gpus, task.phase, devices, exchange, freeze
    )


@contextlib.contextmanager
def _frozen(task: Task, writer: Writer, part: Part, for_gpus: list[str]) -> Iterator[Dump]:
    def once_frozen() -> None:
        _refuse_foreign_processes(task.job)
        note_clocks(task.job.init, part.process)

    pids, sink = task.job.init.tree(), _Sink(task, writer)
    arguments = [
        *carry.DUMP_ARGUMENTS,
        plugins.LOAD,
        *watches.dump_arguments(pids),
        *sockets.dump_arguments(pids),
        *channels.dump_arguments(part.process),
        *for_gpus,
    ]
    with contextlib.ExitStack() as stack:
        with task.phase("dump"):
            dumping = dumped(
                task.toolkit, task.job.init, task.job.user, arguments, sink, once_frozen
            )
            dump = stack.enter_context(dumping)
        yield dump


def _capture(task: Task, writer: Writer, part: Part, dump: Dump, log: Recording) -> list[SavedFile]:
    """What CRIU leaves out, as it is at the moment of the image. Returns the files to flush."""
    job, images = task.job, dump.images
    with task.phase("capture"), _whole_throughout(job) as pids:
        listed = Image.parse(images[FILES], File)
        describe_tree(pids, job.shim, part.process)
        part.fingerprint.mapped_files.extend(mapped_files(pids, job.user))
        sockets.settle(job.init, task.peers.is_peer, listed.entries, images)
        channels.capture_input(job.init, job.shim, part.process)
        earlier = _earlier_files(task)
        written = carry.carry(job, task.sandbox, log, writer, part, listed.entries, dump, earlier)
        log.begin()
        for name, data in (images | {FILES: bytes(listed)}).items():
            writer.add_bytes(name, data)
    return written


def _earlier_files(task: Task) -> SavedFiles:
    for summary in task.job.run.checkpoints[:1]:
        with (
            contextlib.suppress(RepriseError),  # Then every file is read again.
            task.open_checkpoint(summary.sequence) as reader,
        ):
            return saved_files(reader)
    return SavedFiles()


@contextlib.contextmanager
def _whole_throughout(job: Job) -> Iterator[list[int]]:
    """A job that is killed or thawed in mid-dump can leave an image that only looks whole."""
    pids = job.init.tree()
    try:
        yield pids
    finally:
        if not processes.tracer(job.init.pid) and job.init.alive():
            raise Again("CRIU was killed, which let the job run on while it was being saved.")
        if len(pids) < 2 or job.init.tree() != pids or not job.shim.alive():
            raise ended_first()
    # Init reaps at once, so this one has only just died, and may have been the job itself.
    if not all(map(Process.find, processes.children(job.init.pid))):
        raise Again("a process of the job ended as it was being frozen.", cause=Cause.ABORTED)


def _commit(task: Task, writer: Writer, part: Part, written: Written, reason: str) -> None:
    part.phases.extend(task.outcome.phases)
    task.expected_bytes = writer.bytes_read
    with task.phase("commit"):
        written.flush()
        task.peers.commit(writer, part, reason, task.moved, task.outcome)


def _end(task: Task, part: Part) -> None:
    """The outcome comes first: whoever sees the job die will ask why."""
    criu = processes.tracer(task.job.init.pid)
    task.job.journal.save_may_have_run(True)  # It runs on as soon as CRIU or this worker is killed.
    task.outcome.ending = ReleaseResponse.ENDING_STOPPED
    task.job.journal.save_outcome(task.outcome)
    channels.take_input(task.job.init, part.process)
    sockets.reset_when_closed(task.job.init)
    task.job.init.kill_tree()
    task.job.journal.save_may_have_run(not (criu and criu.alive()))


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
        return self._task.moved(self._writer.bytes_done) + self._writer.bytes_read
