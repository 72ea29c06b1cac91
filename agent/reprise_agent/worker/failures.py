"""From a failed CRIU to a message worth reading, and a log that the user can open."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from reprise_agent.criu.diagnosis import culprit, diagnose
from reprise_agent.criu.invocation import CriuFailed
from reprise_agent.preflight.obstacles import SAVE_ITSELF
from reprise_agent.worker.task import Task
from reprise_core.linux import processes
from reprise_proto.errors import Cause, RepriseError

_LOGS_KEPT = 20


def ended_first() -> RepriseError:
    return RepriseError("the job ended first.", cause=Cause.ABORTED)


def explained(
    task: Task, failure: CriuFailed, obstacles: Sequence[RepriseError] = ()
) -> RepriseError:
    """An obstacle names the process and the cure, which CRIU's log seldom does."""
    what, cure = diagnose(failure.log)
    pids = {processes.inner_pid(pid): pid for pid in task.job.init.tree()}
    if what and not cure and (pid := pids.get(culprit(failure.log) or 0)):
        what = f"{processes.describe(pid)} holds something that cannot be saved. CRIU says: {what}."
        cure = SAVE_ITSELF
    else:
        what = f"{failure.what.removesuffix('.')}: {what}." if what else failure.what
    if obstacles:
        what, cure = obstacles[0].what, obstacles[0].cure
    path = _keep_log(task, failure.log)
    return RepriseError(
        what,
        f"{cure}\nCRIU's log is {path} on {os.uname().nodename}.".strip(),
        failure.cause,
    )


def _keep_log(task: Task, log: str) -> Path:
    """In a folder that is the agent's, so that the user cannot plant a link in it."""
    folder = task.toolkit.folder.with_name("logs")
    prefix = f"{task.job.user.uid}-"
    for old in sorted(folder.glob(f"{prefix}*"), key=os.path.getmtime)[:-_LOGS_KEPT]:
        old.unlink(missing_ok=True)
    handle, path = tempfile.mkstemp(".log", prefix, folder)
    with open(handle, "w") as file:
        file.write(log)
        os.fchown(handle, task.job.user.uid, -1)
    return Path(path)
