"""Freezing and dumping the job, for a checkpoint or for a trial, and what a failure means."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator

from reprise_agent.criu import channels, plugins, sockets
from reprise_agent.criu.connections import Unsettled
from reprise_agent.criu.dump import CriuKilled, Dump, Sink, dumped
from reprise_agent.criu.invocation import CriuFailed
from reprise_agent.criu.tree import note_clocks
from reprise_agent.files import carry
from reprise_agent.gpu.errors import RetryCheckpoint, Wrecked
from reprise_agent.job import Job
from reprise_agent.linux import cgroups
from reprise_agent.preflight import backlog, watches
from reprise_agent.preflight.foreign_processes import find_foreign_processes
from reprise_agent.preflight.obstacles import find_obstacles
from reprise_agent.preflight.steps import refuse_killed_step
from reprise_agent.preflight.vforks import await_execs
from reprise_agent.worker.failures import ended_first, explained
from reprise_agent.worker.task import Task
from reprise_core.linux import processes
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.v1.process_pb2 import ProcessState

_PAUSES = (0.1, 0.3, 1.0)
"""After each try. A process that is starting can spoil one."""
_BUSY_SECONDS = 20
"""For how long tries go on that end at once, because the job is forever making connections."""


class _Connecting(Again):
    pass


def persist(try_once: Callable[[], None]) -> None:
    pauses, deadline = list(_PAUSES), time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return try_once()
        except Again as error:
            if isinstance(error, _Connecting) and time.monotonic() < deadline:
                time.sleep(random.uniform(0, _PAUSES[0]))
            elif pauses:
                time.sleep(pauses.pop(0))
            else:
                raise


def refuse_unsafe(task: Task) -> None:
    if not (pids := task.job.init.tree()):
        raise ended_first()
    if cgroups.is_frozen(task.job.init.pid):  # CRIU would wait for its own code to run there.
        raise RepriseError("the job is suspended.", "It can be saved once it has been resumed.")
    await_execs(task.job.init)
    backlog.await_settled(task.job.init)
    _refuse_foreign_processes(task.job)
    refuse_killed_step(task.job)
    carry.refuse_removed_scratch(task.job, task.sandbox)
    task.expected_bytes = processes.resident_bytes(pids)


@contextlib.contextmanager
def diagnosed(task: Task) -> Iterator[None]:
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
        obstacles = find_obstacles(task.job)
        failure = explained(task, error, obstacles)
        lasting = obstacles or error.cause is Cause.DEADLINE_EXCEEDED
        raise failure if lasting else Again.of(failure) from None


@contextlib.contextmanager
def frozen(task: Task, sink: Sink, state: ProcessState, for_gpus: list[str]) -> Iterator[Dump]:
    """A trial leaves out the job's pages, and leaves its connections alone."""
    job, whole = task.job, not task.request.HasField("trial")

    def once_frozen() -> None:
        _refuse_foreign_processes(job)
        note_clocks(job.init, state)
        for error in backlog.unsettled(job.init).values() if whole else ():
            raise _Connecting.of(error)

    pids = job.init.tree()
    arguments = [
        *carry.DUMP_ARGUMENTS,
        plugins.LOAD,
        *watches.dump_arguments(pids),
        *sockets.dump_arguments(pids, with_tcp=whole),
        *channels.dump_arguments(state),
        *for_gpus,
    ]
    dumping = dumped(
        task.toolkit, job.init, job.user, arguments, sink, once_frozen, with_pages=whole
    )
    with contextlib.ExitStack() as stack:
        with task.phase("dump") if whole else contextlib.nullcontext():
            dump = stack.enter_context(dumping)
        yield dump


def _refuse_foreign_processes(job: Job) -> None:
    for foreign in find_foreign_processes(job):
        raise foreign
