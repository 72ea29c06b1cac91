"""What the controller knows of one job."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass

from reprise_proto.errors import Cause, RepriseError
from reprise_shim.slurm.commands import Commands

_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "SIGNALING", "RESIZING")
_NO_LIMIT = ("UNLIMITED", "365-00:00:00")  # the backfill scheduler rewrites the first as the second
_COLUMNS = (
    *("JobID", "JobArrayID", "State", "Reason", "RestartCnt", "BatchFlag", "Requeue"),
    *("SubmitTime", "EndTime", "PreemptTime", "TimeLimit", "Comment"),
    *("StartTime", "Partition", "QOS"),
)


@dataclass(frozen=True)
class Job:
    """The controller's record of the job, at one moment."""

    id: str
    address: str
    """`1234_7` for an array task, whose plain id may stand for the whole array."""
    state: str
    timed_out: bool
    restarts: int
    batch: bool
    requeueable: bool
    submitted: int
    ends: int | None
    preempted: int | None
    """When its grace time began."""
    comment: str
    started: int | None
    partition: str
    qos: str

    @property
    def live(self) -> bool:
        return self.state in _LIVE_STATES

    @property
    def leader(self) -> str:
        """A heterogeneous job, whose components are `1234+0` and so on, is requeued as a whole."""
        return self.address.partition("+")[0]

    @classmethod
    def parse(cls, row: Mapping[str, str]) -> "Job":
        preempted = _time(row["PreemptTime"])
        endless = row["TimeLimit"] in _NO_LIMIT and not preempted
        return cls(
            id=row["JobID"].strip(),
            address=row["JobArrayID"],
            state=row["State"],
            timed_out=row["Reason"] == "TimeLimit",
            restarts=int(row["RestartCnt"]),
            batch=row["BatchFlag"] != "0",
            requeueable=row["Requeue"] != "0",
            submitted=int(row["SubmitTime"]),
            ends=None if endless else _time(row["EndTime"]),
            preempted=preempted,
            comment="" if row["Comment"] == "(null)" else row["Comment"],
            started=_time(row["StartTime"]),
            partition=row["Partition"],
            qos=row["QOS"],
        )


def query(command: Commands, job_id: str) -> Job:
    # squeue escapes nothing, so the separator is one that no comment can contain.
    separator = f"|{os.urandom(8).hex()}|"
    layout = ",".join(f"{column}:{separator}" for column in _COLUMNS)
    options = ("--noheader", "--all", "--states=all", f"--jobs={job_id}")
    cells = command("squeue", *options, f"--Format={layout}").split(separator)
    # The id of an array's last task selects all of its tasks.
    for start in range(0, len(cells) - len(_COLUMNS), len(_COLUMNS)):
        row = dict(zip(_COLUMNS, cells[start:], strict=False))
        if row["JobID"].strip() == job_id:
            with contextlib.suppress(ValueError):  # reported below
                return Job.parse(row)
    raise RepriseError(
        f"squeue gave no readable record of job {job_id}.",
        "If this is not a Slurm job, unset SLURM_JOB_ID.",
        Cause.UNAVAILABLE,
    )


def _time(cell: str) -> int | None:
    return int(cell) if cell.isdigit() else None
