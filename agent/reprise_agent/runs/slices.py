"""The account of a job's runs, and the site's ceilings on it."""

from collections.abc import Callable
from typing import Final

from reprise_core.options.scheduling import SchedulingOptions
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration
from reprise_proto.v1.record_pb2 import JobDescription, JobRecord
from reprise_proto.v1.scheduling_pb2 import Scheduling

_AGENTS_OWN: Final = (
    *("used_seconds", "retries", "never_ran"),
    *("former_node", "lost_seconds", "kept_seconds"),
)


def apply_ceilings(wishes: Scheduling, site: SchedulingOptions, say: Callable[[str], None]) -> None:
    """A default that is lowered is not worth a word."""
    if not wishes.scheduler:
        return
    defaults = site.scheduling(scheduled=True)
    if site.total_time_ceiling and not 0 < wishes.total_seconds <= site.total_time_ceiling:
        if wishes.total_seconds != defaults.total_seconds:
            say(f"this site lowers --total-time to {format_duration(site.total_time_ceiling)}.")
        wishes.total_seconds = site.total_time_ceiling
    if site.max_requeues_ceiling is not None and wishes.most_requeues > site.max_requeues_ceiling:
        if wishes.most_requeues != defaults.most_requeues:
            say(f"this site lowers --max-requeues to {site.max_requeues_ceiling}.")
        wishes.most_requeues = site.max_requeues_ceiling


def open_slice(job: JobDescription, former: JobRecord | None, ran_until: float, now: float) -> None:
    """`former` is the record of the run that this one follows on from, if any."""
    account = job.scheduling
    for field in _AGENTS_OWN:
        account.ClearField(field)
    account.slices, account.began = 1, now
    account.began_from = former.checkpoints[0].sequence if former and former.checkpoints else 0
    if former is None:
        return
    before = former.job.scheduling
    if before.never_ran:
        account.former_node, account.lost_seconds = before.former_node, before.lost_seconds
        account.kept_seconds = before.kept_seconds
    else:
        account.former_node = former.claim.node
        saved = former.checkpoints[0].created if former.checkpoints else 0
        account.kept_seconds = max(0.0, saved - (before.began or saved))
        if former.state != JobRecord.STOPPED:
            account.lost_seconds = max(0.0, ran_until - max(before.began, saved))
    if former.job.identity != job.identity or not before.slices:
        return
    if before.never_ran:
        account.slices, account.used_seconds = before.slices, before.used_seconds
        account.retries = before.retries + 1
    else:
        account.slices = before.slices + 1
        account.used_seconds = before.used_seconds + max(0.0, ran_until - before.began)
    if account.HasField("total_seconds") and account.used_seconds >= account.total_seconds:
        raise RepriseError(
            f'"{former.name}" has used its --total-time of '
            f"{format_duration(account.total_seconds)}.",
            f"To continue it, run it with a higher limit and --name {former.name}",
            Cause.RESOURCE_EXHAUSTED,
        )
