"""The drill of stored checkpoints, which the agent restores in isolation."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reprise_core.settings import Settings
from reprise_drill.verdicts import Verdict
from reprise_proto import summaries
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1 import agent_pb2 as api
from reprise_proto.v1.record_pb2 import JobRecord
from reprise_proto.v1.rehearsal_pb2 import Rehearsal
from reprise_shim import job_requests
from reprise_shim.connection import Connection
from reprise_shim.reporter import Reporter

_FIRST_TO_BE_KILLED = "1000"
_VERDICTS: dict[int, Verdict] = {
    Rehearsal.VERDICT_PASSED: "passed",
    Rehearsal.VERDICT_FAILED: "failed",
}


@dataclass
class StoredResult:
    name: str
    verdict: Verdict
    why: str
    seconds: float = 0
    checkpoint: dict[str, Any] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)
    processes: int = 0
    untried: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    output: str = ""
    exit_status: int | None = None


def drill(settings: Settings, store_flag: str | None, say: Reporter) -> list[StoredResult]:
    named = (settings.replace(name=name) for name in dict.fromkeys(settings.stored))
    jobs = [job_requests.job_name(each, store_flag) for each in named] or _all(settings)
    # A copy inherits it, so that a lack of memory never costs the node a real job.
    Path("/proc/self/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)
    results = []
    for job in jobs:
        say(f'restoring "{job.name}" in isolation.')
        began = time.monotonic()
        try:
            results.append(_result(job.name, _rehearse(settings, job)))
        except RepriseError as error:
            mistyped = error.cause is Cause.NOT_FOUND and settings.stored
            if mistyped or error.cause is Cause.INVALID_ARGUMENT:
                raise
            verdict: Verdict = "failed" if error.cause is Cause.DATA_LOSS else "inconclusive"
            results.append(StoredResult(job.name, verdict, f"It cannot be drilled: {error}"))
        results[-1].seconds = round(time.monotonic() - began, 3)
    return results


def _all(settings: Settings) -> list[api.JobName]:
    """Those that could be continued, or that are too damaged to tell."""
    request = api.ListRequest(store=settings.store_location)
    return [
        api.JobName(name=job.name, store=job.store)
        for job in job_requests.ask(
            settings, lambda agent: agent.call(agent.stub.List, request)
        ).jobs
        if job.checkpoints or job.state == JobRecord.STATE_UNSPECIFIED
    ]


def _rehearse(settings: Settings, job: api.JobName) -> Rehearsal:
    pacing = settings.pacing_policy(scheduled=False, elapsed=0)
    request = api.RehearseRequest(job=job, run_seconds=settings.run_for, pacing=pacing)

    def question(agent: Connection) -> Rehearsal:
        with job_requests.showing(settings, agent, "restoring", job.name, "rehearse"):
            return agent.call(agent.stub.Rehearse, request).rehearsal

    return job_requests.ask(settings, question)


def _result(name: str, told: Rehearsal) -> StoredResult:
    result = StoredResult(name, _VERDICTS.get(told.verdict, "inconclusive"), told.why)
    if told.HasField("checkpoint"):
        result.checkpoint = summaries.as_json(told.checkpoint)
    for phase in told.phases:
        result.phases[phase.name] = round(result.phases.get(phase.name, 0) + phase.seconds, 3)
    result.processes = told.processes
    result.untried, result.notices = list(told.untried), list(told.notices)
    result.output = told.output.decode(errors="backslashreplace")
    result.exit_status = told.exit_status if told.HasField("exit_status") else None
    return result
