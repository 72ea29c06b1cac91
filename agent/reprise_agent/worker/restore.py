"""The restore, top to bottom. A block that fails takes the half-made job with it."""

import contextlib
from collections.abc import Iterator
from functools import partial

from reprise_agent.criu.invocation import CriuFailed
from reprise_agent.criu.restore import Restored, restored
from reprise_agent.fit.misfit import describe
from reprise_agent.gpu.errors import RetryRestore
from reprise_agent.image.reader import Reader
from reprise_agent.linux import processes
from reprise_agent.linux.entry import SHARED_NAMESPACES, Entry, privileged
from reprise_agent.worker import channels, init_program, outputs
from reprise_agent.worker.failures import explained
from reprise_agent.worker.identity import former_self
from reprise_agent.worker.journal import identity_of
from reprise_agent.worker.suitability import all_misfits
from reprise_agent.worker.task import Task
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import printable
from reprise_proto.v1.image_pb2 import Part

_ARGUMENTS = ("--file-locks",)


def restore(task: Task) -> None:
    """From the newest checkpoint that can be restored."""
    failures: list[tuple[int, RepriseError]] = []
    for summary in task.run.checkpoints:
        task.expected_bytes = summary.logical_bytes
        try:
            with task.history.open_checkpoint(summary.sequence) as reader:
                try:
                    _restore_from(task, reader)
                except RetryRestore:
                    _restore_from(task, reader)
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


def _restore_from(task: Task, reader: Reader) -> None:
    part = reader.manifest.parts[0]
    del task.outcome.phases[:]
    _refuse_misfits(task, part)
    journal_gpu = partial(task.journal.save_undo, "gpu")
    with (
        task.gpus.restoring(part.gpu, task.run.request.devices, journal_gpu) as gpus,
        _running(task, reader, gpus.criu_arguments, gpus.descriptors) as job,
    ):
        gpus.resume({processes.inner_pid(pid): pid for pid in job.init.tree()}, task.phase)
        outputs.put_back(task, reader, task.outcome.restored)
        task.outcome.restored.input_ended = part.process.input_ended
        task.outcome.init.CopyFrom(identity_of(job.init))
        task.outcome.keeper.CopyFrom(identity_of(job.keeper))
    journal_gpu("")


def _refuse_misfits(task: Task, part: Part) -> None:
    version, devices = task.toolkit.criu.version, task.run.request.devices
    found = all_misfits(part, version, task.shim, task.user, task.gpus, devices)
    if found:
        raise RepriseError(f"it does not fit this node:\n{describe(found)}")


@contextlib.contextmanager
def _running(
    task: Task, reader: Reader, arguments: list[str], fds: list[int]
) -> Iterator[Restored]:
    state = reader.manifest.parts[0].process
    with Entry(former_self(state, task.user)) as entry, contextlib.ExitStack() as stack:
        inherited = channels.replacements(state, task.descriptors)
        inherited |= stack.enter_context(init_program.provided(reader, state))
        arguments = [*_ARGUMENTS, *arguments]
        arguments += [f"--inherit-fd=fd[{fd}]:{key}" for key, fd in inherited.items()]
        fds = [*fds, *inherited.values()]
        entry.join_cgroups(task.shim)
        entry.copy_limits(task.shim)
        entry.join_namespaces(task.shim, SHARED_NAMESPACES)
        if not privileged():
            entry.make_user_namespace()
        try:
            with task.phase("restore"):
                job = stack.enter_context(
                    restored(task.toolkit, entry, state, arguments, fds, reader, task.moved)
                )
                channels.refill_input(state, task.descriptors)
                job.resume()
        except CriuFailed as failure:
            raise explained(task, failure) from None
        yield job


def _put_back_newest_output(task: Task) -> None:
    """A job that cannot go on should at least keep what it had printed."""
    for summary in task.run.checkpoints:
        with (
            contextlib.suppress(RepriseError, OSError),
            task.history.open_checkpoint(summary.sequence) as reader,
        ):
            outputs.put_back(task, reader, task.outcome.restored)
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
