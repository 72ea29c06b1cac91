"""A store's jobs at one moment, as a table and as JSON."""

import os
import pwd
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reprise_cli import report
from reprise_cli.selection import Selection, outcome_of
from reprise_core.settings import Settings
from reprise_proto.units import format_size
from reprise_proto.v1.agent_pb2 import Job, ListRequest
from reprise_shim.connection import Connection

_RECENT_SECONDS = 86400
_HEADINGS: tuple[str, ...] = (
    *("NAME", "JOB", "STATE", "NODE", "SLICES", "LAST CHECKPOINT", "AT RISK"),
    *("SIZE", "STORED", "COMMAND"),
)


@dataclass(frozen=True)
class Listing:
    request: ListRequest
    jobs: Sequence[Job]
    in_slurm: Mapping[str, str]
    hidden: Sequence[Job]
    is_filtered: bool

    @classmethod
    def fetch(
        cls, settings: Settings, selection: Selection, hides: bool, agent: Connection
    ) -> "Listing":
        """If it `hides`, jobs that finished long ago are only counted."""
        request = ListRequest(
            store=settings.store_location,
            stranded_by_driver=settings.stranded_by or "",
            all_users=settings.all_users,
        )
        jobs, hidden = list[Job](), list[Job]()
        for job in selection.chosen(agent.call(agent.stub.List, request).jobs):
            (hidden if hides and _is_old(job) else jobs).append(job)
        return cls(request, jobs, report.slurm_states(jobs), hidden, not selection.is_everything)

    @property
    def gist(self) -> object:
        """All that does not change just because time passes."""
        return self.in_slurm, [
            (job.owner, job.name, job.state, job.runs, job.checkpoints[:], job.problems[:])
            for job in self.jobs
        ]

    def as_json(self) -> dict[str, object]:
        jobs = [report.job_json(job, self.in_slurm.get(job.name)) for job in self.jobs]
        return {"store": self.request.store, "jobs": jobs}

    def lines(self) -> list[str]:
        if self.hidden and not self.jobs:
            return [self._total()]
        if not self.jobs:
            store, kind = self.request.store, "stranded " * bool(self.request.stranded_by_driver)
            kind = "such " + kind if self.is_filtered else kind
            return [f"No {kind}jobs in {store}{', which does not exist' * is_absent(store)}."]
        rows = [_HEADINGS, *map(self._row, self.jobs)]
        if not any(job.description.scheduling.job_id for job in self.jobs):
            rows = [(row[0], *row[2:]) for row in rows]
        if self.request.all_users or self.request.stranded_by_driver:
            owners = ["OWNER", *(_user_name(job.owner) for job in self.jobs)]
            rows = [(owner, *row) for owner, row in zip(owners, rows, strict=True)]
        problems = (
            report.indented(f"{job.name} (uid {job.owner}): {problem.what}")
            for job in self.jobs
            for problem in job.problems
        )
        said = (line for text in problems for line in text.split("\n"))
        return [*report.table(rows), *said, self._total()]

    def _total(self) -> str:
        states = Counter(map(outcome_of, self.jobs))
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        shown = f"{report.amount(self.jobs)}: {counts}." if self.jobs else ""
        older = f"--all shows {report.amount(self.hidden)} that finished over a day ago."
        return f"{shown} {older * bool(self.hidden)}".strip()

    def _row(self, job: Job) -> tuple[str, ...]:
        last = job.checkpoints[0] if job.checkpoints else None
        scheduled = f"{job.description.scheduling.job_id} {self.in_slurm.get(job.name, '')}"
        return (
            job.name,
            scheduled.strip() or "-",
            *(report.state_in_words(job), job.node, str(report.slices_of(job))),
            report.ago(last.created) if last else "-",
            report.at_risk(job),
            format_size(last.logical_bytes) if last else "-",
            format_size(job.stored_bytes) if last else "-",
            _purpose(job)[:60],
        )


def _purpose(job: Job) -> str:
    """A tool's script has a name that says nothing."""
    name, command = job.description.scheduling.job_name, report.command_of(job)
    return command if name in command else f"{name}: {command}"


def _is_old(job: Job) -> bool:
    is_over = report.state_of(job) == "finished" and not (job.pinned or job.problems)
    return is_over and time.time() - job.updated > _RECENT_SECONDS


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_absent(store: str) -> bool:
    return os.path.isabs(store) and not os.path.isdir(store)
