"""Steps of Slurm's own `srun`, whose tasks are outside the job's tree and so in no checkpoint.

When Slurm ends a job it kills such a step first, and the script goes on as if that had failed. So a
step counts for a little while after it was last seen.
"""

import time
from collections.abc import Iterator

from reprise_agent.job import Job
from reprise_core.linux import processes
from reprise_proto.errors import RepriseError

_LOOK_SECONDS, _COUNTS_SECONDS = 3.0, 20.0
_CURE = "Call it as `srun`, without its path, under `reprise sbatch`. Or use `srun reprise run`."


def find_steps(job: Job) -> Iterator[RepriseError]:
    """And notes the time, if there is one."""
    for pid in (pid for pid in job.init.tree() if processes.program(pid) == "srun"):
        job.journal.save_step_seen(time.monotonic())
        what = "is Slurm's own, whose tasks run outside the job and would be lost."
        yield RepriseError(f"{processes.describe(pid)} {what}", _CURE)
        return


def look_for_steps(job: Job) -> float:
    list(find_steps(job))
    return _LOOK_SECONDS


def refuse_killed_step(job: Job) -> None:
    if job.journal.stop() and time.monotonic() - job.journal.step_seen() < _COUNTS_SECONDS:
        raise RepriseError(
            "a step of Slurm's own srun has just ended, and the script may have lost its work.",
            _CURE,
        )
