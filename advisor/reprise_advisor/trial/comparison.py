"""Everything that `reprise compare` finds."""

import calendar
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from reprise_advisor import chains, long_qos, usage
from reprise_advisor.aliases import Aliases
from reprise_advisor.cells.moments import DAY
from reprise_advisor.exports.history import History, read_history
from reprise_advisor.exports.window import Window
from reprise_advisor.screening.findings import screen
from reprise_advisor.trial import checkpoints, verdicts
from reprise_advisor.trial.changes import changes
from reprise_advisor.trial.measures import Measure, Measures
from reprise_advisor.trial.plan import Candidate, Plan, candidates_of, read_plan
from reprise_advisor.trial.requests import read_requests
from reprise_advisor.trial.roster import roster
from reprise_advisor.trial.side import Side, Who
from reprise_core.options.trial import Period, TrialOptions

_QUEUE = ("Partition", "Submit", "Start")
_NEEDS = {
    **{f"exposed_{unit}": ("State", "JobName", *needs) for unit, needs in usage.NEEDS.items()},
    "completion_time": chains.NEEDS,
    "completed_share": chains.NEEDS,
    "wait": _QUEUE,
    "backfilled_share": ("Partition", "Start", "Flags"),
    "long_qos_jobs": ("QOS",),
}


def compare(before: Path, after: Path, options: TrialOptions) -> dict[str, Any]:
    plan = read_plan(options.plan) if options.plan else None
    if plan:
        agreed = {"resubmit_within": plan.resubmit_within, "long_qos": plan.long_qos}
        agreed = {key: value for key, value in agreed.items() if value and key not in options.given}
        options = options.replace(**agreed | {"anonymize": options.anonymize or plan.anonymized})
    requests = read_requests(options.exceptions, options.dates) if options.exceptions else None
    store = checkpoints.read_checkpoints(options.checkpoints) if options.checkpoints else None
    histories = (
        _within("BEFORE", read_history([before], options), options.before_days),
        _within("AFTER", read_history([after], options), options.after_days),
    )
    plan = plan or _unagreed(histories[0], options)
    return _Comparison(histories, plan, options).result(requests, store)


def _within(name: str, history: History, days: Period | None) -> History:
    if days:
        first, last = (calendar.timegm(day.timetuple()) for day in days)
        history.window = Window(first, last + DAY - 1)
    if history.window:
        inside = history.runs.select(history.window.holds()).to_series()
        if not inside.all():
            history.runs = history.runs.filter(inside)
            history.ledger.remark(
                f"{len(inside) - history.runs.height:,} of its jobs lie outside its window, and "
                f"are left out. --{name.lower()}-days sets the window."
            )
    return history


def _unagreed(before: History, options: TrialOptions) -> Plan:
    """The candidates that a plan would have had, and no thresholds."""
    found = screen(before, options.replace(anonymize=False))
    user = before.has("User")
    return Plan(
        candidates=tuple(
            Candidate(application=each["application"], user=each["user"] if user else None)
            for each in candidates_of(found)
        )
    )


def _label(candidate: dict[str, Any]) -> str:
    return f"{candidate['application']} ({candidate['user'] or 'all users'})"


class _Comparison:
    def __init__(
        self, histories: tuple[History, History], plan: Plan, options: TrialOptions
    ) -> None:
        self._plan, self._options = plan, options
        self._alias = Aliases(options.anonymize, *(history.runs for history in histories))
        self._who = roster(plan, histories[0], self._alias)
        self._sides = [
            Side(name, history, self._who, options.resubmit_within)
            for name, history in zip(("BEFORE", "AFTER"), histories, strict=True)
        ]
        self._measures = Measures(*self._sides)
        used = (side.runs.filter("started")["partition"].unique() for side in self._sides)
        self._partitions = sorted({name for names in used for name in names} - {""})
        self._long_qos = sorted(
            {
                name
                for history in histories
                for name in long_qos.long_qos(history.runs, options.long_qos)
            }
        )

    def result(self, requests: pl.DataFrame | None, store: pl.DataFrame | None) -> dict[str, Any]:
        measures, (before, after) = self._measures, self._sides
        completions = [
            self._given("completion_time", measures.completion, index)
            for index in range(len(self._who))
        ]
        candidates = [
            self._candidate(index, who, completions[index], store)
            for index, who in enumerate(self._who)
        ]
        found = {
            **{
                f"exposed_{unit}": self._given(f"exposed_{unit}", self._exposed, unit)
                for unit in usage.HOURS
            },
            "completion_time": self._given(
                "completion_time", measures.overall_completion, completions
            ),
            "completed_share": self._given("completed_share", measures.completed_share),
            "wait": self._given("wait", measures.wait, self._partitions),
            "backfilled_share": self._given(
                "backfilled_share", measures.backfilled_share, self._partitions
            ),
            "long_qos_jobs": self._given("long_qos_jobs", measures.long_qos_jobs, self._long_qos),
            **self._requested(requests),
        }
        criteria = {key: self._judged(key, measure) for key, measure in found.items()}
        labels = list(map(_label, candidates))
        return {
            "verdict": verdicts.overall(each["verdict"] for each in criteria.values()),
            "before": self._summary(before),
            "after": self._summary(after),
            "criteria": criteria,
            "cluster": {
                f"exposed_{unit}": verdicts.judged(
                    self._given(f"exposed_{unit}", self._everybody, unit), None
                )
                for unit in usage.HOURS
            },
            "candidates": candidates,
            "partitions": list(map(self._queue, self._partitions)),
            "long_qos": [self._alias("qos", name) for name in self._long_qos],
            "rule": chains.rule(self._options.resubmit_within),
            "warnings": changes(before, after, self._partitions, labels, self._alias),
            "notes": list(self._notes(requests, store, candidates)),
        }

    def _given(self, key: str, measure: Callable[..., Measure], *arguments: object) -> Measure:
        missing = [f for f in _NEEDS[key] if not all(side.history.has(f) for side in self._sides)]
        return (
            Measure(doubt=f"an export lacks {', '.join(missing)}")
            if missing
            else measure(*arguments)
        )

    def _judged(self, key: str, measure: Measure) -> dict[str, Any]:
        return verdicts.judged(measure, self._plan.thresholds.get(key), key.endswith("_share"))

    def _exposed(self, unit: str) -> Measure:
        measure = self._measures.exposed(unit, [side.runs for side in self._sides])
        share = self._measures.exposed_share(unit)
        threshold = self._plan.thresholds.get(f"exposed_{unit}")
        if threshold is not None and (share is None or share - 1 > threshold):
            measure.caveat = (
                "the candidates ran less, and the share of it exposed did not fall enough"
            )
        return measure

    def _everybody(self, unit: str) -> Measure:
        runs = [side.history.runs.filter(usage.IS_INTERRUPTED) for side in self._sides]
        return self._measures.exposed(unit, runs)

    def _requested(self, requests: pl.DataFrame | None) -> dict[str, Measure]:
        keys = "exception_requests", "exception_grants"
        if requests is None:
            return {key: Measure(doubt="no list was given with --exceptions") for key in keys}
        inside = self._in_windows(requests)
        grants = [each.filter("granted") for each in inside]
        asked, granted = (
            self._measures.rate([pl.repeat(1, each.height, eager=True) for each in tables])
            for tables in (inside, grants)
        )
        if requests["granted"].null_count():
            granted = Measure(doubt="the list has no column that says what was granted")
        first_day_after = self._sides[1].window.start // DAY
        if requests.filter(pl.col("moment") // DAY >= first_day_after).is_empty():
            asked.caveat = granted.caveat = (
                "the list ends before AFTER begins, so it may be out of date"
            )
        return dict(zip(keys, (asked, granted), strict=True))

    def _in_windows(self, requests: pl.DataFrame) -> list[pl.DataFrame]:
        """By whole days. A day that both windows touch is AFTER's."""
        day = pl.col("moment") // DAY
        before, after = (
            day.is_between(s.window.start // DAY, s.window.end // DAY) for s in self._sides
        )
        return [requests.filter(before, ~after), requests.filter(after)]

    def _candidate(
        self, index: int, who: Who, completion: Measure, store: pl.DataFrame | None
    ) -> dict[str, Any]:
        application, user = who
        runs = [side.runs.filter(candidate=index) for side in self._sides]
        own = [side.chains.filter(candidate=index) for side in self._sides]
        return {
            "application": self._alias("application", application),
            "user": None if user is None else self._alias("user", user),
            "chains": {
                name: {
                    "all": each.height,
                    "completed": each["completed"].sum(),
                    "open": each["open"].sum(),
                }
                for name, each in zip(("before", "after"), own, strict=True)
            },
            "requeues": runs[1].select(usage.in_state("REQUEUED").sum()).item(),
            "completion_time": self._judged("completion_time", completion),
            **{
                f"exposed_{unit}": self._judged(
                    f"exposed_{unit}",
                    self._given(f"exposed_{unit}", self._measures.exposed, unit, runs),
                )
                for unit in usage.HOURS
            },
            "checkpoints": None if store is None else checkpoints.of_runs(store, runs[1]),
        }

    def _queue(self, partition: str) -> dict[str, Any]:
        measures, only = self._measures, [partition]
        backfilled = self._given("backfilled_share", measures.backfilled_share, only)
        return {
            "name": self._alias("partition", partition),
            "wait": self._judged("wait", self._given("wait", measures.wait, only)),
            "wait_90": verdicts.judged(self._given("wait", measures.wait, only, 0.9), None),
            "backfilled_share": self._judged("backfilled_share", backfilled),
        }

    def _summary(self, side: Side) -> dict[str, Any]:
        counts = side.history.runs.select(
            allocations=pl.col("started").sum(),
            timeouts=usage.in_state("TIMEOUT").sum(),
            requeues=usage.in_state("REQUEUED").sum(),
        )
        return {
            "window": side.window.as_json(),
            **counts.row(0, named=True),
            "rows": side.history.ledger.summary(),
        }

    def _notes(
        self, requests: pl.DataFrame | None, store: pl.DataFrame | None, candidates: list[Any]
    ) -> Iterator[str]:
        needs = {key.replace("_", " "): facts for key, facts in _NEEDS.items()}
        for side in self._sides:
            for note in side.history.ledger.notes() + side.history.lacking(needs):
                yield f"{side.name}: {note}"
        for each in candidates:
            if not each["chains"]["before"]["all"]:
                yield f"The plan's candidate {_label(each)} has no jobs in BEFORE. Is it mistyped?"
        if requests is not None:
            outside = requests.height - sum(each.height for each in self._in_windows(requests))
            if outside:
                yield f"{outside:,} of {requests.height:,} exception requests fit neither window."
        listing = f"root makes with `{checkpoints.COMMAND}`"
        if store is None:
            yield f"For checkpoint times, give --checkpoints the file that {listing}."
        elif not any(each["checkpoints"] for each in candidates):
            yield f"None of the candidates' jobs is in the store's listing, which {listing}."
