"""Everything that `reprise screen` finds. A result that lacks a column is None."""

from typing import Any

import polars as pl

from reprise_advisor import chains, usage
from reprise_advisor.aliases import Aliases
from reprise_advisor.exports.history import History
from reprise_advisor.screening import candidates, exceptions, exposure, floods
from reprise_advisor.screening.resubmissions import resubmissions
from reprise_core.options.trial import TrialOptions

_GROUPS = {"application": "JobName", "user": "User", "account": "Account", "partition": "Partition"}
_NEEDS = {
    "timeouts and preemptions": ("State",),
    "node-hours": usage.NEEDS["node_hours"],
    "GPU-hours": usage.NEEDS["gpu_hours"],
    "applications and candidates": ("JobName",),
    **{f"{kind}s": (fact,) for kind, fact in list(_GROUPS.items())[1:]},
    "resubmissions": chains.NEEDS,
    "long QOS": ("QOS",),
    "floods": floods.NEEDS,
    "seeing overlaps and requeues": ("JobID",),
}


def screen(history: History, options: TrialOptions) -> dict[str, Any]:
    alias = Aliases(options.anonymize, history.runs)
    within = options.resubmit_within
    linkable = history.has(*chains.NEEDS)
    links = chains.links(history.runs if linkable else history.runs.clear(), within)
    interrupted = history.runs.with_row_index("row").filter(usage.IS_INTERRUPTED)
    interrupted = interrupted.join(links, "row", "left")
    most = None if options.csv else exposure.LISTED
    found = exposure.totals(history) | {
        "window": history.window and history.window.as_json(),
        "candidates": candidates.candidates(history, interrupted, alias, most)
        if history.has("State", "JobName")
        else None,
        "ranking": candidates.RULE,
        "questions": list(candidates.QUESTIONS),
    }
    for kind, fact in _GROUPS.items():
        known = history.has("State", fact)
        found[f"{kind}s"] = exposure.by(history, interrupted, kind, alias) if known else None
    return found | {
        "periods": exposure.periods(history, interrupted) if history.has("State") else None,
        "resubmissions": resubmissions(history, interrupted, links, within, alias)
        if linkable
        else None,
        "long_qos": exceptions.exceptions(history, options.long_qos, alias)
        if history.has("QOS")
        else None,
        "floods": floods.floods(history, options.overhead, alias)
        if history.has(*floods.NEEDS)
        else None,
        "rows": history.ledger.summary(),
        "notes": [*history.ledger.notes(), *history.lacking(_NEEDS), *_doubts(history, options)],
    }


def _doubts(history: History, options: TrialOptions) -> list[str]:
    runs, doubts = history.runs, []
    if history.has("AllocTRES") and runs.height and not runs["gpus"].sum():
        doubts.append(
            "No job shows a GPU. If the cluster has some, slurm.conf must list gres/gpu in "
            "AccountingStorageTRES for accounting to count them."
        )
    if history.has("User") and runs.height >= 100 and runs["user"].n_unique() == 1:
        doubts.append(
            "All the jobs are one user's. sacct needs --allusers to show the others, and under "
            "PrivateData an operator to run it."
        )
    if history.window and (strays := runs.select((~history.window.holds()).sum()).item()):
        doubts.append(f"{strays:,} of the jobs lie far outside the period of the others.")
    used = set(runs.select(pl.col("qos").unique().cast(pl.String).str.to_lowercase())["qos"])
    if unused := [name for name in options.long_qos if name.lower() not in used]:
        names = "some QOS" if options.anonymize else ", ".join(unused)
        doubts.append(f"--long-qos names {names}, which no job used.")
    return doubts
