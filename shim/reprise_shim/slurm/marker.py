"""The mark by which Reprise knows a job for life.

A job id is reused, and a requeue resets the submit time, so nothing that Slurm keeps will do. The
first run therefore appends a marker to the job's Comment, which survives every kind of requeue:

    [reprise JOB FIRST_SUBMIT_TIME NAME_DIGEST@ATTEMPT ...]
"""

import contextlib
import hashlib
import os
import re
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from reprise_proto.errors import RepriseError
from reprise_shim.slurm.commands import Commands
from reprise_shim.slurm.record import Job, query

_LOCK_SECONDS = 5
_COMMENT_BYTES = 1024  # the controller refuses more
_PLUGIN = (
    "Reprise marks a job in its comment. If the site's job submit plugin refuses that, ask an "
    "administrator to let owners change Comment, Requeue and ExcNodeList."
)
_MARKER = re.compile(r"\[reprise (\S+) (\d+)((?: [0-9a-f]+@\d+)*)\]")


@dataclass
class Marker:
    address: str
    first_submitted: int
    requeues: dict[str, int] = field(default_factory=dict)
    """For each name's digest, the first attempt in which it asked for a requeue."""

    @classmethod
    def read(cls, job: Job) -> "Marker":
        """The job's own marker, or a new one. A marker copied from another job is ignored."""
        for address, submitted, entries in _MARKER.findall(job.comment):
            if address == job.address and (job.restarts or int(submitted) == job.submitted):
                pairs = (entry.split("@") for entry in entries.split())
                return cls(address, int(submitted), {name: int(run) for name, run in pairs})
        return cls(job.address, job.submitted)

    def note_requeue(self, name: str, attempt: int) -> None:
        self.requeues.setdefault(_digest(name), attempt)

    def requeued_before(self, name: str, attempt: int) -> bool:
        return self.requeues.get(_digest(name), attempt) < attempt

    def write(self, command: Commands, job: Job) -> None:
        """Make sure that the job's comment holds all that this marker does."""
        if self._is_in(job):
            return
        with _node_lock(f"{os.getuid()}-{job.id}"):
            job = query(command, job.id)
            if self._is_in(job):
                return
            if len(os.fsencode(comment := self._added_to(job.comment))) > _COMMENT_BYTES:
                raise RepriseError(
                    f"The comment of Slurm job {job.address} leaves no room for the mark by which "
                    "Reprise knows the job after a requeue.",
                    f"Keep --comment under {_COMMENT_BYTES - 100} bytes.",
                )
            try:
                command("scontrol", "update", f"JobId={job.address}", f"Comment={comment}")
            except RepriseError as error:
                raise RepriseError(error.what, error.cure or _PLUGIN, error.cause) from None

    def _is_in(self, job: Job) -> bool:
        """Also learns what other shims have added."""
        self.requeues |= Marker.read(job).requeues
        wanted = _MARKER.search(self._added_to(job.comment))
        return bool(wanted and wanted[0] in job.comment)

    def _added_to(self, comment: str) -> str:
        """The user's text, then this marker. The last names give way if there is no room."""
        text = re.sub(f" ?{_MARKER.pattern}", "", comment)
        marked = f"{text}{' ' if text else ''}[reprise {self.address} {self.first_submitted}"
        for name, attempt in self.requeues.items():
            if len(os.fsencode(longer := f"{marked} {name}@{attempt}")) < _COMMENT_BYTES:
                marked = longer
        return marked + "]"


def _digest(name: str) -> str:
    """Names are long, and comments are short and public."""
    return hashlib.blake2s(os.fsencode(name), digest_size=5).hexdigest()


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
