"""The checkpoint, top to bottom. Leaving any block, for any reason, lets the job run again."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from reprise_agent.compat.fingerprint import mapped_files, node_fingerprint
from reprise_agent.criu import channels, sockets, system_v
from reprise_agent.criu.dump import Dump
from reprise_agent.criu.images import FILES, Image
from reprise_agent.criu.tree import describe_tree
from reprise_agent.files import carry, litter
from reprise_agent.files.copies import saved_files
from reprise_agent.files.undo.recording import Recording, gate_closed, recording
from reprise_agent.files.written import Written, written_by
from reprise_agent.gpu.cut import Exchange
from reprise_agent.gpu.errors import Wrecked
from reprise_agent.gpu.steps import uses_nccl
from reprise_agent.gpu.suspension import Suspension
from reprise_agent.image.folder import FORMAT
from reprise_agent.image.writer import Writer
from reprise_agent.job import Job
from reprise_agent.supplement import capture as supplement
from reprise_agent.supplement import host_names
from reprise_agent.worker.dumping import diagnosed, frozen, persist, refuse_unsafe
from reprise_agent.worker.failures import ended_first
from reprise_agent.worker.freezing import freezer
from reprise_agent.worker.sink import WriterSink
from reprise_agent.worker.storage import method_of
from reprise_agent.worker.task import Task
from reprise_core import portable
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.v1.agent_pb2 import ReleaseResponse
from reprise_proto.v1.criu_pb2 import File
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.process_pb2 import SavedFiles


def checkpoint(task: Task) -> None:
    def try_once() -> None:
        del task.outcome.phases[:]
        with task.peers.round() as wanted, diagnosed(task):
            if wanted:
                _checkpoint(task)

    # Of a job's parts only the one that began tries again, or they would never stop.
    try_once() if task.request.checkpoint.follows else persist(try_once)


def _checkpoint(task: Task) -> None:
    job, peers, reason = task.job, task.peers, task.request.checkpoint.reason
    refuse_unsafe(task)
    part, claim = _new_part(task), task.history.held(job.run.claim_id)
    exchange = peers.join_exchange() if uses_nccl(job.init.tree()) else None
    with (
        peers.new_writer(claim, method_of(task.request), reason) as writer,
        written_by(job) as written,
        recording(job, task.sandbox, task.stretches, writer.sequence, part.process) as log,
        contextlib.ExitStack() as rescue,
    ):
        commit = partial(_commit, task, writer, part, written)
        sink = WriterSink(task, writer)
        with _off_gpus(task, exchange, sink) as gpus:
            part.gpu.CopyFrom(gpus.state)
            sink.note_overlap()
            if gpus.state.exported:
                part.format = FORMAT
            with (
                gate_closed(job.journal, log.table),
                peers.link_down(),
                frozen(task, sink, part.process, gpus.criu_arguments) as dump,
            ):
                peers.barrier("frozen")  # Files that the parts share are now at rest.
                carried = _capture(task, writer, part, dump, log)
                written.add(carried.written, part.process.outputs)
                if stop := peers.agree(job.journal.stop()):
                    commit(stop)  # Durable, and only then
                    _end(task, part)
                    gpus.job_ended()
                else:
                    rescue.enter_context(_committing_if_wrecked(partial(commit, reason)))
        task.journal_gpus("")
        if not stop:
            commit(reason)  # The job runs again.
    if stop:
        system_v.remove(dump.system_v, job.shim)
        litter.clear(job, carried.litter, task.stretches)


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


def _off_gpus(
    task: Task, exchange: Exchange | None, sink: WriterSink
) -> AbstractContextManager[Suspension]:
    job, devices = task.job, task.job.run.request.devices
    freeze = freezer(job, job.init)
    return task.gpus.suspended(
        job.init.tree, task.journal_gpus, task.phase, devices, exchange, freeze, sink
    )


def _capture(task: Task, writer: Writer, part: Part, dump: Dump, log: Recording) -> carry.Carried:
    """What CRIU leaves out, as it is at the moment of the image."""
    job, images = task.job, dump.images
    with task.phase("capture"), _whole_throughout(job) as pids:
        listed = Image.parse(images[FILES], File)
        describe_tree(pids, job.shim, len(job.containers()), part.process)
        part.fingerprint.mapped_files.extend(mapped_files(pids, job.user))
        shut = sockets.settle(job.init, task.peers.is_peer, listed.entries, images)
        rest = supplement.capture(pids, listed.entries, dump, shut)
        if not task.peers.is_peer:  # The parts of a job keep their first names anyway.
            rest.former_hosts = host_names.remembered(pids, listed.entries, *task.sandbox.hosts())
        writer.add_bytes(supplement.STREAM, rest.SerializeToString())
        channels.capture_input(job.init, job.shim, part.process)
        earlier = _earlier_files(task)
        carried = carry.carry(job, task.sandbox, log, writer, part, listed.entries, dump, earlier)
        log.begin()
        for name, data in (images | {FILES: bytes(listed)}).items():
            writer.add_bytes(name, data)
    return carried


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
