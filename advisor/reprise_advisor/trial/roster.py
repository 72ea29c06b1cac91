"""Who a plan's candidates are in the exports."""

import polars as pl

from reprise_advisor import applications
from reprise_advisor.aliases import Aliases
from reprise_advisor.cells import job_ids
from reprise_advisor.exports.history import History
from reprise_advisor.trial.plan import Candidate, Plan
from reprise_advisor.trial.side import Who
from reprise_proto.errors import Cause, RepriseError


def roster(plan: Plan, before: History, alias: Aliases) -> list[Who]:
    found = [
        _behind(candidate, before, alias) if plan.anonymized else _named(candidate, before)
        for candidate in plan.candidates
    ]
    return list(dict.fromkeys(found))


def _named(candidate: Candidate, before: History) -> Who:
    """Somebody who adds a candidate may well write one of its jobs' names."""
    name = pl.select(applications.application(pl.lit(candidate.application))).item()
    if (before.runs["application"] == candidate.application).any():
        name = candidate.application
    elif candidate.application == Aliases.NONE:
        name = ""
    return name, "" if candidate.user == Aliases.NONE else candidate.user


def _behind(candidate: Candidate, before: History, alias: Aliases) -> Who:
    number, task, _ = job_ids.parsed(pl.Series([candidate.job or ""])).row(0)
    runs = before.runs.filter(pl.col("number") == pl.lit(number, pl.UInt32), task=task)
    if runs.is_empty():
        raise RepriseError(
            f'the plan is anonymized, and knows "{candidate.application}" only by the job '
            f"{candidate.job or '(none)'}, which BEFORE does not hold.",
            "Give as BEFORE the export that the plan was made from.",
            Cause.INVALID_ARGUMENT,
        )
    # Of jobs that share a reused id, the interrupted one has an example.
    application, user = runs.sort(pl.col("example").is_null())["application", "user"].row(0)
    alias.agree("application", application, candidate.application)
    alias.agree("user", user, candidate.user or "")
    return application, user if candidate.user else None
