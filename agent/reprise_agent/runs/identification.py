"""Giving a `reprise run` of a batch script its job."""

import time
from collections.abc import Callable, Iterator

from reprise_agent.history.catalog import Catalog
from reprise_agent.runs import matching
from reprise_agent.runs.matching import Known
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import printable
from reprise_proto.summaries import as_typed, in_a_line
from reprise_proto.v1.agent_pb2 import IdentifyRequest, IdentifyResponse
from reprise_proto.v1.record_pb2 import Pass

_SIBLING_SECONDS = 15
"""For runs that the script has started beside this one to come to their jobs."""
_POLL_SECONDS = 0.5


def identify(
    catalog: Catalog, request: IdentifyRequest, wanted: Callable[[], bool]
) -> IdentifyResponse:
    new, patience = request.seen, time.monotonic() + _SIBLING_SECONDS
    while wanted():
        known = list(_known(catalog, new))
        job = matching.match(new, known, resume=request.resume)
        if not job and (left := matching.left_behind(new, request.command, known)):
            if time.monotonic() > patience:
                raise _left_behind(new, left)
            time.sleep(_POLL_SECONDS)
            continue
        name = job.name if job else matching.free_name(new.asked_name, known)
        if (job and job.seen.attempt >= new.attempt) or _take(catalog, name, new, job):
            overtaken = bool(job and matching.is_overtaken(job, known))
            notice = "" if job else _why_its_own(name, new, known)
            return IdentifyResponse(name=name, notice=notice, overtaken=overtaken)
    raise RepriseError("the caller is gone.", cause=Cause.ABORTED)


def _known(catalog: Catalog, new: Pass) -> Iterator[Known]:
    for name in catalog.passes.names(new.identity) | {new.asked_name}:
        if not (history := catalog.open(name)):
            continue
        seen, record = catalog.passes.latest(history.folder, new.identity), history.read(_ignore)
        if record and record.job.identity != new.identity:
            record = None
        if record and not seen:  # Format 1 has no passes.
            (seen := Pass()).CopyFrom(new)
            seen.id, seen.attempt = "", record.job.attempt
        if seen:
            yield Known(name, seen, record)


def _ignore(damage: str) -> None:
    """Whoever registers the job hears of it."""


def _take(catalog: Catalog, name: str, new: Pass, job: Known | None) -> bool:
    (seen := Pass()).CopyFrom(new)
    seen.first_seen = (job and job.seen.first_seen) or time.time()
    if job:
        seen.volatile[:] = sorted({*job.seen.volatile, *matching.differences(new, job.seen)})
    return catalog.passes.take(catalog.open_or_create(name).folder, seen)


def _why_its_own(name: str, new: Pass, known: list[Known]) -> str:
    if passed := [job.name for job in known if job.seen.attempt < new.attempt and job.finished]:
        return f'starting "{name}" from zero, since it is not as the finished {in_a_line(passed)}.'
    return f'this pass of the script is a job of its own, "{name}".' * (name != new.asked_name)


def _left_behind(new: Pass, job: Known) -> RepriseError:
    assert job.record
    if job.seen.command != new.command:
        how = f"Its command was: {printable(as_typed(job.record.job))}"
    elif new.named and job.seen.asked_name != new.asked_name:
        how = f'This run has the name "{new.asked_name}".'
    else:
        how = f"They differ in: {in_a_line(matching.differences(new, job.seen))}."
    return RepriseError(
        f'this run would start from zero, while "{job.name}", which the script began before its '
        f"requeue, has a checkpoint that no run continues.\n{how}",
        "Keep what is given to `reprise run` the same in each allocation: use $SLURM_JOB_ID, and "
        f"not the date. To continue that job, run it with --name {job.name} --continue. "
        "To start from zero, submit the script anew.",
        Cause.ALREADY_EXISTS,
    )
