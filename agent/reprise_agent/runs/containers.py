"""The agent's part in a run's containers: it opens one when asked, and closes those left."""

from collections.abc import Iterable

from reprise_agent.apptainer import mounting
from reprise_agent.apptainer.containers import close_container, open_container
from reprise_agent.apptainer.holder import Failed
from reprise_agent.criu.channels import opened_pipe
from reprise_agent.linux.entry import privileged
from reprise_agent.runs.node import Caller, Node
from reprise_agent.runs.run import Run
from reprise_core.linux import processes
from reprise_core.linux.native import CONTROL_FD
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1 import worker_pb2
from reprise_proto.v1.agent_pb2 import OpenContainerResponse
from reprise_proto.v1.apptainer_pb2 import ContainerOrder, JobContainer

_MOST_CONTAINERS = 256
_LOOK_SECONDS = 5.0


def are_offered(entry: worker_pb2.Run, node: Node) -> bool:
    return bool(node.settings.site) and privileged() and not entry.HasField("container")


def open_for(runs: Iterable[Run], caller: Caller, order: ContainerOrder) -> OpenContainerResponse:
    line = processes.ancestry(caller.process.pid)
    own = [
        run for run in runs if run.user.uid == caller.user.uid and are_offered(run.entry, run.node)
    ]
    if not (run := next((r for r in own if r.running and r.init.pid in line), None)):
        is_starting = any(not r.entry.HasField("init") and not r.over for r in own)
        cause = Cause.UNAVAILABLE if is_starting else Cause.NOT_FOUND
        raise RepriseError("the agent knows no job that this process is in.", cause=cause)
    if not order.command:
        raise RepriseError("a container needs a command.", cause=Cause.INVALID_ARGUMENT)
    if len(run.job.containers()) >= _MOST_CONTAINERS:
        what = f"the job has {_MOST_CONTAINERS} containers on this node already."
        raise RepriseError(what, cause=Cause.RESOURCE_EXHAUSTED)
    container = JobContainer(order=order, root=mounting.new_root(run.node.shared_dir, run.user))
    container.asker = processes.inner_pid(caller.process.pid)
    try:
        with opened_pipe(run.init.pid, CONTROL_FD) as lifeline:
            held = open_container(run.job, run.init, container, lifeline)
    except Failed:
        return OpenContainerResponse()
    if run.over:
        close_all(run)
    return OpenContainerResponse(
        root=container.root, variables=held.variables, folder=held.folder, said=held.said
    )


def close_unused(run: Run) -> float:
    """Returns when to look again."""
    known, job = run.journal.containers(), run.job
    used = {container.root for container in job.containers()}
    for container in (each for each in known if each.root not in used and run.init.alive()):
        close_container(job, run.init, container)
    return _LOOK_SECONDS


def close_all(run: Run) -> None:
    job = run.job
    for container in run.journal.containers():
        beside = job.init if job.init.alive() or container.restored else job.shim
        close_container(job, beside, container)
