"""A worker's life: load, await one request on stdin (a socket), carry it out, note the outcome."""

import os
import resource
import signal
import socket
import sys
import traceback

from reprise_agent.gpu.errors import Wrecked
from reprise_agent.history.claim import Superseded
from reprise_agent.worker.checkpoint import checkpoint
from reprise_agent.worker.failures import ended_first
from reprise_agent.worker.rehearsal import rehearse
from reprise_agent.worker.restore import restore
from reprise_agent.worker.task import Task
from reprise_agent.worker.trial import trial
from reprise_agent.worker.undo import undo
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import to_problem
from reprise_proto.v1.agent_pb2 import ReleaseResponse
from reprise_proto.v1.worker_pb2 import WorkerRequest

LONGEST_REQUEST = 1 << 17
_OPERATIONS = {
    "checkpoint": checkpoint,
    "restore": restore,
    "thaw": undo,
    "trial": trial,
    "rehearse": rehearse,
}
_ENDINGS = {Wrecked: ReleaseResponse.ENDING_WRECKED, Superseded: ReleaseResponse.ENDING_SUPERSEDED}


def main() -> None:
    # A scheduler may send this to all of a job's processes, at the moment that we matter most.
    signal.signal(signal.SIGTERM, lambda *_: None)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    import cryptography.hazmat.primitives.ciphers.aead  # noqa: F401  # While there is time.

    agent = socket.socket(fileno=0)
    message, fds, _, _ = socket.recv_fds(agent, LONGEST_REQUEST, 16, socket.MSG_CMSG_CLOEXEC)
    if not message:
        return
    request = WorkerRequest.FromString(message)
    # The first descriptor is the journal's lock, which stays open until this process ends.
    task = Task(request, dict(zip(request.restore.descriptors, fds[1:], strict=True)), agent)
    try:
        with task.lifetime:
            _OPERATIONS[str(request.WhichOneof("operation"))](task)
    except Exception as error:
        _failed(task, error)
    task.job.journal.save_outcome(task.outcome)


def _failed(task: Task, error: Exception) -> None:
    if isinstance(error, OSError) and _job_is_gone(task):
        error = ended_first()
    if not isinstance(error, RepriseError):
        traceback.print_exception(error)
        error = RepriseError(f"unexpected error: {error!r}.", cause=Cause.INTERNAL)
    task.outcome.problem.CopyFrom(to_problem(error))
    if ending := _ENDINGS.get(type(error)):
        task.outcome.ending = ending
        task.job.journal.save_outcome(task.outcome)
        task.job.init.kill_tree()


def _job_is_gone(task: Task) -> bool:
    """Its files in /proc go a moment before it does."""
    watched = task.job.init if task.job.run.HasField("init") else task.job.shim
    return not task.job.shim.alive() or watched.wait(1)


if __name__ == "__main__":
    main()
    sys.stderr.flush()
    os._exit(0)  # A thread may be stuck in a store that has stopped answering.
