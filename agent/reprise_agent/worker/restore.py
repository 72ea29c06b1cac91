"""The restore, top to bottom. A block that fails takes the half-made job with it."""

import contextlib
from collections.abc import Iterator
from functools import partial

from reprise_agent.compat.misfit import describe
from reprise_agent.criu.images import FILES, TREE, Edited, Image
from reprise_agent.criu.invocation import CriuFailed
from reprise_agent.criu.orphans import give_own_sessions
from reprise_agent.criu.restore import Restored, restored
from reprise_agent.files.rollback import LastRun
from reprise_agent.gpu.errors import RetryRestore
from reprise_agent.image.reader import Reader
from reprise_agent.linux.entry import SHARED_NAMESPACES, Entry, privileged
from reprise_agent.worker import channels, files, limits, outputs, sockets
from reprise_agent.worker.failures import explained
from reprise_agent.worker.identity import former_self
from reprise_agent.worker.job_network import JobNetwork
from reprise_agent.worker.journal import identity_of
from reprise_agent.worker.other_jobs import last_run
from reprise_agent.worker.restored_files import RestoredFiles, rolled_back
from reprise_agent.worker.reunions import Homing, Party, Reunion, gathered
from reprise_agent.worker.suitability import all_misfits
from reprise_agent.worker.task import Task
from reprise_core.linux import processes
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.problems import printable
from reprise_proto.v1.criu_pb2 import File, Process
from reprise_proto.v1.image_pb2 import Part


def restore(task: Task) -> None:
    with gathered(task) as party:
        if isinstance(party, Reunion) and not task.run.checkpoints:
            party.start()
        else:
            _restore_newest(task, party)


def _restore_newest(task: Task, party: Party) -> None:
    """Of the checkpoints that can be restored."""
    failures: list[tuple[int, RepriseError]] = []
    for summary in task.run.checkpoints:
        task.expected_bytes = summary.logical_bytes
        try:
            try:
                _try(task, party, summary.sequence)
            except Again:
                _try(task, party, summary.sequence)
        except RepriseError as error:
            failures.append((summary.sequence, error))
            # Going back in time is no cure for a store that is away for the moment.
            if error.cause is Cause.UNAVAILABLE or not task.shim.alive():
                break
            continue
        task.outcome.restored.checkpoint.CopyFrom(summary)
        task.outcome.restored.checkpoint.ClearField("phases")
        task.outcome.restored.checkpoint.phases.extend(task.outcome.phases)
        task.outcome.restored.notices.extend(
            printable(f"fell back from checkpoint {sequence}: {error}")
            for sequence, error in failures
        )
        return
    _put_back_newest_output(task)
    raise _refusal(task, failures)


def _try(task: Task, party: Party, sequence: int) -> None:
    with party.homing() as homing, task.open_checkpoint(sequence) as reader:
        try:
            _restore_from(task, reader, homing)
        except RetryRestore as error:
            raise Again.of(error) from None


def _restore_from(task: Task, reader: Reader, homing: Homing) -> None:
    part = reader.manifest.parts[0]
    del task.outcome.phases[:]
    _refuse_misfits(task, part)
    before = last_run(task, reader.manifest)
    journal_gpu = partial(task.journal.save_undo, "gpu")
    homing.await_files()
    with (
        rolled_back(task, reader, before) as restored_files,
        homing.housed(reader) as home,
        task.gpus.restoring(part.gpu, task.run.request.devices, journal_gpu) as gpus,
        held(task, reader, restored_files, home, gpus.criu_arguments, gpus.descriptors) as job,
    ):
        homing.await_restored()
        task.journal.save_keeper(job.keeper)
        task.journal.save_may_have_run(True)
        job.resume()
        gpus.resume({processes.inner_pid(pid): pid for pid in job.init.tree()}, task.phase)
        homing.connect(home)
        notices = outputs.put_back(task, reader, before)
    journal_gpu("")
    task.outcome.init.CopyFrom(identity_of(job.init))
    task.outcome.keeper.CopyFrom(identity_of(job.keeper))
    task.outcome.gpus = sum(gpu.used for gpu in part.gpu.gpus)
    told = task.outcome.restored
    told.notices.extend(map(printable, [*restored_files.rollback.notices, *notices, *gpus.notices]))
    told.input_ended = part.process.input_ended
    told.input_path, told.input_offset = part.process.input_path, part.process.input_offset


def _refuse_misfits(task: Task, part: Part) -> None:
    version, devices = task.toolkit.criu.version, task.run.request.devices
    found = all_misfits(part, version, task.shim, task.user, task.gpus, devices)
    if found:
        origin = task.run.checkpoints[0].node
        raise RepriseError(
            f"it does not fit this node:\n{describe(found)}",
            f"Continue it on a node that is as {origin} was when it was saved there.",
        )


def _adapted(task: Task, reader: Reader, restored_files: RestoredFiles, rehome: bool) -> Edited:
    """The image, made to suit this node and this allocation."""
    image, listed = Edited(reader), Image.parse(reader.read_bytes(FILES), File)
    restored_files.edit(listed.entries, image)
    if rehome:
        sockets.rehome(task.place, task.run.request.group, listed.entries)
    limits.follow_shim(task.shim, reader.manifest.parts[0].process.init_pid, reader, image)
    image.replace(FILES, bytes(listed))
    tree = Image.parse(reader.read_bytes(TREE), Process)
    give_own_sessions(tree.entries)
    image.replace(TREE, bytes(tree))
    channels.disown_terminals(reader, image)
    return image


@contextlib.contextmanager
def held(
    task: Task,
    reader: Reader,
    restored_files: RestoredFiles,
    home: JobNetwork | None,
    for_gpus: list[str],
    fds: list[int],
) -> Iterator[Restored]:
    state = reader.manifest.parts[0].process
    inherited = channels.replacements(state, task.descriptors)
    arguments = [*files.RESTORE_ARGUMENTS, *sockets.ARGUMENTS, *for_gpus]
    arguments += [f"--inherit-fd=fd[{fd}]:{key}" for key, fd in inherited.items()]
    fds = [*fds, *inherited.values()]
    with Entry(former_self(state, task.user)) as entry, contextlib.ExitStack() as stack:
        entry.join_cgroups(task.shim)
        entry.copy_limits(task.shim)
        entry.join_namespaces(task.shim, SHARED_NAMESPACES)
        if home:
            home.enter(entry)
        if not privileged():
            entry.make_user_namespace()
        entry.mount_private(files.private_folder(task))
        for old, new in restored_files.moved.items():
            entry.alias_folder(old, new)
        try:
            with task.phase("restore"), restored_files.nameless_files_named():
                image = _adapted(task, reader, restored_files, not (home and home.has_addresses))
                job = stack.enter_context(
                    restored(
                        task.toolkit,
                        entry,
                        state,
                        arguments,
                        fds,
                        image,
                        task.moved,
                        restored_files.furnish,
                    )
                )
                channels.refill(state, task.descriptors, task.user)
            yield job
        except CriuFailed as failure:
            # It may have been killed, which is no reason to go back to an older checkpoint.
            told = explained(task, failure)
            raise told if told.cause is Cause.DEADLINE_EXCEEDED else Again.of(told) from None


def _put_back_newest_output(task: Task) -> None:
    """A job that cannot go on should at least keep what it had printed."""
    for summary in task.run.checkpoints:
        with (
            contextlib.suppress(RepriseError, OSError),
            task.open_checkpoint(summary.sequence) as reader,
        ):
            outputs.put_back(task, reader, LastRun(ran_on=False))
            return


def _refusal(task: Task, failures: list[tuple[int, RepriseError]]) -> RepriseError:
    by_text: dict[str, list[str]] = {}
    for sequence, error in failures:
        by_text.setdefault(str(error), []).append(str(sequence))
    reasons = [f"Checkpoint {' and '.join(numbers)}: {text}" for text, numbers in by_text.items()]
    return RepriseError(
        "\n".join([f'"{task.name}" cannot be continued.', *reasons]),
        "Its checkpoints are kept. To start from zero instead, use --fresh.",
        failures[0][1].cause,
    )
