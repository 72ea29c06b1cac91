"""Slurm, through `squeue` and `scontrol`.

A job id is reused, and a requeue resets the submit time, so nothing that Slurm keeps names a job
for life. The first run therefore appends a marker to the job's Comment, which survives every kind
of requeue:

    [reprise JOB FIRST_SUBMIT_TIME NAME_DIGEST@ATTEMPT ...]

Only the job's id and the task's rank are taken from the environment. `sbatch` passes on the array
variables and the restart count of a job that submits another, so those may describe a stranger.
"""

import contextlib
import hashlib
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from reprise_proto.errors import Cause, RepriseError
from reprise_shim.scheduler import Allocation

_COMMAND_SECONDS = 30  # Slurm's clients retry a busy controller for about this long
_LOCK_SECONDS = 5
_COMMENT_BYTES = 1024  # the controller refuses more
_MARKER = re.compile(r"\[reprise (\S+) (\d+)((?: [0-9a-f]+@\d+)*)\]")
_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "SIGNALING", "RESIZING")
_NO_LIMIT = ("UNLIMITED", "365-00:00:00")  # the backfill scheduler rewrites the first as the second
_COLUMNS = (
    *("JobID", "JobArrayID", "State", "Reason", "RestartCnt", "BatchFlag", "Requeue"),
    *("SubmitTime", "EndTime", "PreemptTime", "TimeLimit", "Comment"),
)


@dataclass(frozen=True)
class _Job:
    """The controller's record of the job, at one moment."""

    address: str
    """`1234_7` for an array task, whose plain id may stand for the whole array."""
    state: str
    timed_out: bool
    restarts: int
    batch: bool
    requeueable: bool
    submitted: int
    ends: int | None
    preempted: bool
    comment: str

    @property
    def live(self) -> bool:
        return self.state in _LIVE_STATES

    @classmethod
    def parse(cls, row: Mapping[str, str]) -> "_Job":
        preempted = row["PreemptTime"].isdigit()
        endless = row["TimeLimit"] in _NO_LIMIT and not preempted
        return cls(
            address=row["JobArrayID"],
            state=row["State"],
            timed_out=row["Reason"] == "TimeLimit",
            restarts=int(row["RestartCnt"]),
            batch=row["BatchFlag"] != "0",
            requeueable=row["Requeue"] != "0",
            submitted=int(row["SubmitTime"]),
            ends=int(row["EndTime"]) if row["EndTime"].isdigit() and not endless else None,
            preempted=preempted,
            comment="" if row["Comment"] == "(null)" else row["Comment"],
        )


@dataclass
class _Marker:
    address: str
    first_submitted: int
    requeues: dict[str, int] = field(default_factory=dict)
    """For each name's digest, the first attempt in which it asked for a requeue."""

    @classmethod
    def read(cls, job: _Job) -> "_Marker":
        """The job's own marker, or a new one. A marker copied from another job is ignored."""
        for address, submitted, entries in _MARKER.findall(job.comment):
            if address == job.address and (job.restarts or int(submitted) == job.submitted):
                pairs = (entry.split("@") for entry in entries.split())
                return cls(address, int(submitted), {name: int(run) for name, run in pairs})
        return cls(job.address, job.submitted)

    def added_to(self, comment: str) -> str:
        """The user's text, then this marker. The last names give way if there is no room."""
        text = re.sub(f" ?{_MARKER.pattern}", "", comment)
        marked = f"{text}{' ' if text else ''}[reprise {self.address} {self.first_submitted}"
        for name, attempt in self.requeues.items():
            if len(os.fsencode(longer := f"{marked} {name}@{attempt}")) < _COMMENT_BYTES:
                marked = longer
        return marked + "]"


@dataclass
class _Run:
    """What this shim knows, and keeps even if the job's record changes under it."""

    attempt: int
    marker: _Marker
    grace_ends: int | None = None


class Slurm:
    poll_seconds = 10.0
    """One `squeue` each: a thousand jobs put 100 requests a second on the controller."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._job_id = environment.get("SLURM_JOB_ID", "")
        self._environment = {
            name: value
            for name, value in environment.items()
            if not name.startswith(("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON"))
        } | {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC0"}
        self._run: _Run | None = None

    def allocation(self) -> Allocation | None:
        if not self._job_id:
            return None
        job, run = self._look()
        if job.batch:  # nothing else is ever requeued
            self._mark(job, run)
        # The batch shell has a rank too, but no step. Step numbers differ between attempts.
        in_step = "SLURM_STEP_ID" in self._environment
        rank = f".{self._environment.get('SLURM_PROCID', '0')}" if in_step else ""
        cluster = self._environment.get("SLURM_CLUSTER_NAME", "")
        return Allocation(
            label=f"slurm-{job.address}{rank}",
            identity=f"slurm/{cluster}/{job.address}{rank}/{run.marker.first_submitted}",
            attempt=run.attempt,
        )

    def seconds_left(self) -> float | None:
        job, run = self._look()
        if not job.live or job.restarts > run.attempt:
            return 0.0
        if job.batch:
            # Mends a comment that the user has replaced. The deadline matters more than that.
            with contextlib.suppress(RepriseError):
                self._mark(job, run)
        return None if job.ends is None else max(0.0, job.ends - time.time())

    def cancelled(self) -> bool:
        job, run = self._look()
        if job.state == "CANCELLED":
            return True
        # While the job's processes live, COMPLETING hides the cause: rule the others out.
        if job.state != "COMPLETING" or job.timed_out or job.restarts > run.attempt:
            return False
        if job.preempted:
            return bool(job.ends and run.grace_ends and job.ends < run.grace_ends)
        return True

    def requeued(self, name: str) -> bool:
        run = self._run or self._look()[1]
        return run.marker.requeues.get(_digest(name), run.attempt) < run.attempt

    def check_requeueable(self) -> None:
        """Raise now what `requeue` would raise at the deadline."""
        self._check_requeueable(self._look()[0])

    def requeue(self, name: str) -> bool:
        job, run = self._look()
        if job.restarts == run.attempt:
            if not (job.live or job.timed_out):
                return False
            self._check_requeueable(job)
        run.marker.requeues.setdefault(_digest(name), run.attempt)
        # A checkpoint that nothing continues is worse than a missing safeguard.
        with contextlib.suppress(RepriseError):
            self._mark(job, run)
        try:
            self._ask_for_requeue(job, run)
        except RepriseError:
            job, _ = self._look()
            if job.restarts == run.attempt and (job.live or job.timed_out):
                raise
        return self._look()[0].restarts > run.attempt

    def _ask_for_requeue(self, job: _Job, run: _Run) -> None:
        if job.restarts > run.attempt:
            return
        if not job.requeueable:
            self._command("scontrol", "update", f"JobId={job.address}", "Requeue=1")
        if job.live:
            # Without `Incomplete` this would revive a job that was cancelled a moment ago. With
            # it, the controller skips a job that has ended, and may still report success.
            self._command("scontrol", "requeue", "Incomplete", job.address)
            job, _ = self._look()
        if job.timed_out and job.restarts == run.attempt:
            # Safe, because a job that has timed out can no longer be cancelled.
            self._command("scontrol", "requeue", job.address)

    def _check_requeueable(self, job: _Job) -> None:
        if not job.batch:
            raise RepriseError(
                f"Slurm cannot requeue job {job.address}: it was started by salloc or srun.",
                "Run the same command with the same --name in a new allocation, or use sbatch.",
            )
        # Where the site's default is not to requeue, running under Reprise counts as opting in.
        if not job.requeueable and not re.search(
            r"^JobRequeue\s*= (0|no)", self._command("scontrol", "show", "config"), re.M | re.I
        ):
            raise RepriseError(
                f"Slurm will not requeue job {job.address}: it was submitted with --no-requeue.",
                f"Submit it without that, or run: scontrol update JobId={job.address} Requeue=1",
            )

    def _mark(self, job: _Job, run: _Run) -> None:
        """Make sure that the job's comment holds all that this shim knows."""

        def merged(job: _Job) -> str:
            run.marker.requeues = run.marker.requeues | _Marker.read(job).requeues
            return run.marker.added_to(job.comment)

        def recorded(job: _Job) -> bool:
            wanted = _MARKER.search(merged(job))
            return bool(wanted and wanted[0] in job.comment)

        if recorded(job):
            return
        with _node_lock(f"{os.getuid()}-{self._job_id}"):
            job, _ = self._look()
            if recorded(job):
                return
            if len(os.fsencode(comment := merged(job))) > _COMMENT_BYTES:
                raise RepriseError(
                    f"The comment of Slurm job {job.address} leaves no room for the mark by which "
                    "Reprise knows the job after a requeue.",
                    f"Keep --comment under {_COMMENT_BYTES - 100} bytes.",
                )
            self._command("scontrol", "update", f"JobId={job.address}", f"Comment={comment}")

    def _look(self) -> tuple[_Job, _Run]:
        job = self._query()
        if self._run is None:
            # If the job is already being requeued, the controller has counted the next attempt.
            inherited = self._environment.get("SLURM_RESTART_COUNT", "")
            started_as = min(int(inherited) if inherited.isdigit() else 0, job.restarts)
            self._run = _Run(job.restarts if job.live else started_as, _Marker.read(job))
        if job.live and job.preempted:
            self._run.grace_ends = job.ends
        return job, self._run

    def _query(self) -> _Job:
        # squeue escapes nothing, so the separator is one that no comment can contain.
        separator = f"|{os.urandom(8).hex()}|"
        layout = ",".join(f"{column}:{separator}" for column in _COLUMNS)
        options = ("--noheader", "--all", "--states=all", f"--jobs={self._job_id}")
        cells = self._command("squeue", *options, f"--Format={layout}").split(separator)
        # The id of an array's last task selects all of its tasks.
        for start in range(0, len(cells) - len(_COLUMNS), len(_COLUMNS)):
            row = dict(zip(_COLUMNS, cells[start:], strict=False))
            if row["JobID"].strip() == self._job_id:
                with contextlib.suppress(ValueError):  # reported below
                    return _Job.parse(row)
        raise RepriseError(
            f"squeue gave no readable record of job {self._job_id}.",
            "If this is not a Slurm job, unset SLURM_JOB_ID.",
            Cause.UNAVAILABLE,
        )

    def _command(self, *argv: str) -> str:
        action = f"`{' '.join(argv[:2]) if argv[0] == 'scontrol' else argv[0]}`"
        action += f" for Slurm job {self._job_id}"
        try:
            process = _start_shielded(argv, self._environment)
        except OSError as error:
            raise RepriseError(
                f"Cannot run {action}: {error.strerror}.", "Put Slurm's commands on the job's PATH."
            ) from error
        with process:
            try:
                output, complaint = process.communicate(timeout=_COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                raise RepriseError(
                    f"{action} did not answer in {_COMMAND_SECONDS} s.",
                    "Check the controller with `scontrol ping`.",
                    Cause.DEADLINE_EXCEEDED,
                ) from None
            finally:
                process.kill()
        if process.returncode:
            said = (complaint or output).decode(errors="replace").strip()
            raise RepriseError(
                f"{action} failed with status {process.returncode}: {said}", cause=Cause.UNAVAILABLE
            )
        return os.fsdecode(output)


def _digest(name: str) -> str:
    """Names are long, and comments are short and public."""
    return hashlib.blake2s(os.fsencode(name), digest_size=5).hexdigest()


def _start_shielded(
    argv: tuple[str, ...], environment: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """Start a command that the signals meant for the job, a requeue's among them, cannot end."""
    meant_for_job = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, meant_for_job)  # the child inherits the mask
    try:
        return subprocess.Popen(
            argv,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _node_lock(key: str) -> Iterator[None]:
    """Let a job's shims on this node edit its comment in turn: Slurm has no compare-and-swap.

    Anyone can bind the address, so after a short wait this goes on without the lock.
    """
    deadline = time.monotonic() + _LOCK_SECONDS
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):  # taken
                lock.bind(f"\0reprise-slurm-{key}")
                break
            time.sleep(0.02)
        yield
