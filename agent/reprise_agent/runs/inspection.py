"""All that would break a checkpoint of a job that runs on this node."""

import re

from reprise_agent.gpu.steps import Gpus
from reprise_agent.preflight.obstacles import find_obstacles
from reprise_agent.runs.run import Run
from reprise_agent.sandbox.protocol import Sandbox
from reprise_agent.sandbox.selection import sandbox_of
from reprise_agent.store.room import lack_of_room
from reprise_agent.worker.task import gpus_of
from reprise_core.linux import processes
from reprise_proto.errors import Cause, RepriseError


def obstacles_of(run: Run, *, with_trial: bool) -> list[RepriseError]:
    """The trial is for what /proc does not show, and so only if that shows nothing."""
    # In a turn, since a job that is being dumped holds CRIU's descriptors and mappings.
    with run.journal.locked():
        found = find_obstacles(run.job)
    if with_trial and not found and not run.saves_itself:
        try:
            run.try_dump()
        except RepriseError as error:
            found += [] if error.cause is Cause.ABORTED else [error]
    found += sandbox_of_run(run).obstacles()
    pids = run.init.tree()
    if lack := lack_of_room(run.entry.request.job.store, run.user, processes.resident_bytes(pids)):
        found.append(lack)
    return [*found, *gpus_of_run(run).obstacles(pids)]


def holdings_of(run: Run) -> set[tuple[str, str]]:
    """Its programs, with their kinds of descriptor. While these stay, a trial's result does."""
    return {
        (processes.program(pid), "" if _is_plain_file(name) else re.sub(r"\d+", "", name))
        for pid in run.init.tree()
        for name in processes.descriptors(pid).values()
    }


def _is_plain_file(name: str) -> bool:
    return name.startswith("/") and (name.startswith("/dev/shm/") or not name.startswith("/dev/"))


def sandbox_of_run(run: Run) -> Sandbox:
    return sandbox_of(run.job, run.node.site())


def gpus_of_run(run: Run) -> Gpus:
    settings = run.node.settings
    program = str(settings.cuda_checkpoint or "")
    spool = settings.spool if settings.gpu_custom_storage else None
    return gpus_of(run.shim, run.user, program, settings.gpu_memory_headroom, spool)
