"""A drill of a stored checkpoint: a real restore, in isolation, whose copy is then ended.

It takes no claim and writes no record, so the live job never hears of it.
"""

import contextlib
import errno
import os
import signal
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from reprise_agent.compat.credentials import filter_misfits, identity_misfits
from reprise_agent.compat.files import file_misfits
from reprise_agent.compat.fingerprint import node_fingerprint
from reprise_agent.compat.misfit import describe
from reprise_agent.compat.rules import misfits
from reprise_agent.files.capture import DRIVER_LIBRARIES
from reprise_agent.files.copies import saved_files
from reprise_agent.files.last_run import LastRun
from reprise_agent.files.restored import RestoredFiles, rolled_back
from reprise_agent.files.undo.stretches import Stretches
from reprise_agent.files.view import view_of
from reprise_agent.gpu import leftovers, room
from reprise_agent.image.reader import Reader
from reprise_agent.linux.entry import privileged
from reprise_agent.sandbox.isolation import Isolation, Streams, Unfit, isolated
from reprise_agent.worker.rebuilding import held
from reprise_agent.worker.task import Task
from reprise_core.linux.processes import Process
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.problems import printable
from reprise_proto.units import format_duration, format_size
from reprise_proto.v1.node_pb2 import Fingerprint
from reprise_proto.v1.process_pb2 import SavedFile
from reprise_proto.v1.record_pb2 import JobRecord
from reprise_proto.v1.rehearsal_pb2 import Rehearsal

_TRIES = 3
"""The live job may change a file, or drop the checkpoint, while it is being read."""
_CRASHES = {128 + n: n.name for n in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP)}
_GPUS = "CUDA's restore, and running on: a drill takes no GPU."
_PARTS = "Joining the parts, and running on: each part was rebuilt by itself."


class _Cancelled(BaseException):
    """Nobody waits for the verdict any more."""


class _Over(BaseException):
    """A restore that does not end well takes its job with it, and a drill's never may."""


def rehearse(task: Task) -> None:
    told = task.outcome.rehearsal
    task.check_wanted = partial(_check_wanted, task, os.getppid())
    with contextlib.suppress(_Cancelled):
        record = _record(task)
        for _ in range(_TRIES):
            told.Clear()
            del task.outcome.phases[:]
            if not record.checkpoints:
                told.verdict, told.why = Rehearsal.VERDICT_INCONCLUSIVE, "It has no checkpoint."
                return
            try:
                _judge(task, record)
                break
            except RepriseError as error:
                if error.cause is Cause.UNAVAILABLE:
                    raise
                told.verdict = Rehearsal.VERDICT_FAILED
                told.why = printable(f"Checkpoint {told.checkpoint.sequence} failed: {error}")
                record = _record(task)
                if told.checkpoint in record.checkpoints and not isinstance(error, Again):
                    break
        told.phases.extend(task.outcome.phases)


def _record(task: Task) -> JobRecord:
    return task.history.read(lambda _: None) or JobRecord()


def _judge(task: Task, record: JobRecord) -> None:
    told, summary = task.outcome.rehearsal, record.checkpoints[0]
    told.checkpoint.CopyFrom(summary)
    task.expected_bytes = summary.logical_bytes
    try:
        _refuse_unreachable(task, record)
        for part in range(record.job.parts or 1):
            with task.history.open_checkpoint(summary.sequence, part) as reader:
                _rehearse_part(task, record, reader, part if record.job.parts else None)
    except Unfit as why:
        with task.phase("verify"), task.history.open_checkpoint(summary.sequence) as reader:
            reader.verify(task.moved)
        told.verdict = Rehearsal.VERDICT_INCONCLUSIVE
        told.why = printable(f"Checkpoint {summary.sequence} is whole, but {why}")
    else:
        _conclude(told, task.request.rehearse.run_seconds)


def _refuse_unreachable(task: Task, record: JobRecord) -> None:
    if record.job.container:
        raise Unfit(
            "a pod's checkpoint restores only in a new container of its image.",
            "`reprise drill --cluster kubernetes` tries that with a job of its own.",
        )
    if not privileged():
        raise Unfit(
            "isolating its restore takes a site agent.",
            "Ask an administrator to run `reprise agent`.",
        )


def _rehearse_part(task: Task, record: JobRecord, reader: Reader, number: int | None) -> None:
    told, part = task.outcome.rehearsal, reader.manifest.parts[0]
    caller = task.job.shim
    _refuse_misfits(task, reader, caller)
    written = _written_files(task, reader, caller)
    size = _room_to_write(reader, written, caller)
    untried = [_GPUS] * bool(part.gpu.cuda_pids) + [_PARTS] * (number is not None)
    told.untried.extend(step for step in untried if step not in told.untried)
    seconds = 0 if untried else task.request.rehearse.run_seconds
    plugins = leftovers.restore_arguments() if part.gpu.leftovers else []

    (stage := task.sandbox.private_folder).mkdir(0o755, exist_ok=True)
    with (
        isolated(task.job, task.toolkit, stage, size, number) as place,
        contextlib.closing(Streams(part.process.channels, task.job.user)) as streams,
    ):
        task.job.place, task.job.part, task.descriptors = (
            place.visitor,
            number or 0,
            streams.for_job,
        )
        with (
            _rolled_back(task, reader, place, written, record) as restored_files,
            contextlib.suppress(_Over),
            held(task, reader, restored_files, place.network, plugins, []) as (tree, _),
            restored_files.logging(tree.init),
        ):
            told.processes += len(tree.init.tree()) - 1
            if seconds:
                tree.resume()
                if (status := streams.await_end(seconds, tree.init, task.check_wanted)) is not None:
                    told.exit_status = status
            raise _Over
        told.output += streams.output
        told.notices.extend(map(printable, restored_files.notices()))
    with task.phase("verify"):  # Another node would need the files that this one still has.
        for name in (name for name in reader.names() if name.startswith("reprise-")):
            sum(map(len, reader.read(name)))


def _refuse_misfits(task: Task, reader: Reader, caller: Process) -> None:
    """Another node may suit the job, but a file that has changed is the same on all."""
    part, root = reader.manifest.parts[0], Path(f"/proc/{caller.pid}/root")
    drivers, others = Fingerprint(), Fingerprint()
    for file in part.fingerprint.mapped_files:
        is_driver = os.path.basename(file.path).startswith(DRIVER_LIBRARIES)
        (drivers if is_driver else others).mapped_files.append(file)
    of_node = misfits(part.fingerprint, node_fingerprint(task.toolkit.criu.version))
    of_node += filter_misfits(part.process, caller)
    if of_node := [*of_node, *file_misfits(drivers, task.job.user, root)]:
        raise Unfit(
            f"it does not fit this node:\n{describe(of_node)}",
            f"Drill it on a node like {part.fingerprint.host}.",
        )
    if found := identity_misfits(part.process, task.job.user) + file_misfits(
        others, task.job.user, root
    ):
        raise RepriseError(f"it would be refused:\n{describe(found)}")


def _written_files(task: Task, reader: Reader, caller: Process) -> dict[bytes, int]:
    """Those that the job has open for writing, with their sizes now."""
    with view_of(caller.pid, task.job.user) as view:
        sizes = {}
        for file in saved_files(reader).files:
            with contextlib.suppress(OSError):
                status = view.status(file.path)  # Of every file, to wake an automounter.
                written = file.in_use and file.role == SavedFile.ROLE_OWN
                if status and written and stat.S_ISREG(status.st_mode):
                    sizes[file.path] = status.st_size
        return sizes


def _room_to_write(reader: Reader, written: dict[bytes, int], caller: Process) -> int:
    """Half of the spare memory is left alone, for the live job."""
    image, free = sum(map(reader.size, reader.names())), room.left_for(caller.pid)
    # A rollback keeps what it removes.
    if (needed := room.with_margin(image + 2 * sum(written.values()))) > free:
        raise Unfit(
            f"a copy of the job and of the files that it writes needs {format_size(needed)} of "
            f"memory, and {format_size(free)} is free here.",
            "Run the drill in an allocation with more, as with `srun --mem`.",
            Cause.RESOURCE_EXHAUSTED,
        )
    return needed - image + (free - needed) // 2


@contextlib.contextmanager
def _rolled_back(
    task: Task, reader: Reader, place: Isolation, written: dict[bytes, int], record: JobRecord
) -> Iterator[RestoredFiles]:
    """As if the job had just died."""
    before = LastRun(ran_on=record.state != JobRecord.STOPPED)
    stretches = Stretches(task.history.folder, task.job.part, read_only=True)
    needed = [file.path for file in reader.manifest.parts[0].fingerprint.mapped_files]
    needed += [file.path for file in saved_files(reader).files]
    for path in needed:
        if folder := place.shadow.hider(Path(os.fsdecode(path))):
            raise Unfit(f"the job uses {folder}, whose file system takes no overlay.")
    with contextlib.ExitStack() as stack:
        try:
            _detach(task, written)
            restored_files = stack.enter_context(
                rolled_back(task.job, task.sandbox, reader, stretches, before)
            )
        except RepriseError as error:
            raise error if isinstance(error, Unfit) else Again.of(error) from None
        yield restored_files


def _detach(task: Task, written: dict[bytes, int]) -> None:
    """Until it is opened for writing, a file in an overlay grows with the live one."""
    with view_of(task.job.place.pid, task.job.user) as view:
        for path in written:
            try:
                with view.opened(path, os.O_WRONLY):
                    pass
            except OSError as error:  # The rollback tells of any other.
                if error.errno == errno.ENOSPC:
                    raise Unfit("the files that the job writes do not fit in memory.") from None


def _conclude(told: Rehearsal, seconds: float) -> None:
    count = f"{told.processes} process{'es' * (told.processes != 1)}"
    rebuilt = f"Checkpoint {told.checkpoint.sequence} was restored in isolation, with {count}"
    told.verdict = Rehearsal.VERDICT_PASSED
    if told.untried or not seconds:
        told.why = f"{rebuilt}, and was not run."
    elif not told.HasField("exit_status"):
        told.why = f"{rebuilt}, and ran on for {format_duration(seconds)}."
    elif told.exit_status == 0:
        told.why = f"{rebuilt}, and ran to its end."
    elif told.exit_status in _CRASHES:
        told.verdict = Rehearsal.VERDICT_FAILED
        told.why = f"{rebuilt}, but died of {_CRASHES[told.exit_status]}."
    else:
        told.verdict = Rehearsal.VERDICT_INCONCLUSIVE
        told.why = (
            f"{rebuilt}, but ended with status {told.exit_status}. "
            "It may need the network, a device or a service, which a drill withholds."
        )


def _check_wanted(task: Task, agent: int) -> None:
    """Asked at safe moments. A signal's exception could strike while rights are being changed."""
    stopped = task.job.journal.stop() == task.request.operation_id
    if stopped or os.getppid() != agent or not task.job.shim.alive():
        raise _Cancelled
