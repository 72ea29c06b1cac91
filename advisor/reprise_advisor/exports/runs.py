"""From one file's cells to typed rows. Where several columns tell a fact, the best is used."""

from collections.abc import Callable

import polars as pl

from reprise_advisor import applications
from reprise_advisor.cells import durations, job_ids, resources
from reprise_advisor.cells.distinct import by_value
from reprise_advisor.cells.moments import NO_TIME, AmbiguousDate, Calendar
from reprise_advisor.cells.numbers import number
from reprise_advisor.cells.states import INTERRUPTED, STATE, state_of
from reprise_advisor.exports.ledger import Ledger

_Sources = dict[str, Callable[[pl.Series], pl.Series]]


def _counting(read: Callable[[str], int | None]) -> Callable[[pl.Series], pl.Series]:
    return lambda cells: by_value(cells, read, pl.Int64).cast(pl.Int32, strict=False)


_ELAPSED: _Sources = {
    "ElapsedRaw": lambda cells: durations.counted_seconds(cells, 1),
    "Elapsed": durations.clock_seconds,
}
_LIMIT: _Sources = {
    "TimelimitRaw": lambda cells: durations.counted_seconds(cells, 60),
    "Timelimit": durations.limit_seconds,
}
_NODES: _Sources = {
    "AllocTRES": _counting(resources.tres_nodes),
    "NNodes": _counting(number),
    "AllocNodes": _counting(number),
    "NodeList": _counting(resources.listed_nodes),
    "ReqTRES": _counting(resources.tres_nodes),
}
_GPUS: _Sources = {
    "AllocTRES": _counting(resources.tres_gpus),
    "AllocGRES": _counting(resources.gres_gpus),
    "ReqTRES": _counting(resources.tres_gpus),
}
_TIMES = ("Submit", "Eligible", "Start", "End")
_LABELS = ("User", "Account", "Partition", "QOS", "Cluster")
_NEVER_ON_STEPS = ("User", "UID", "Partition", "Timelimit", "TimelimitRaw")
_CUT = "a cell that ends in + was cut off by a fixed width"
_TWO_PARTS = "10:30 could be hours or minutes"


class Runs:
    def __init__(self, name: str, order: str | None, ledger: Ledger) -> None:
        self.calendar = Calendar(name, order)
        self.blocks: list[pl.DataFrame] = []
        self.programs: list[pl.DataFrame] = []
        """The jobs whose steps ran a program that can checkpoint itself."""
        self._name, self._ledger = name, ledger
        self._names = applications.Names()
        self._ids_are_numbers: bool | None = None
        self._waiting: list[pl.DataFrame] = []
        self._doubt: AmbiguousDate | None = None

    def add(self, cells: pl.DataFrame) -> None:
        """Blocks wait until some date shows whether days or months come first."""
        self._waiting.append(self._jobs(cells))
        times = self._times(self._waiting[-1])
        if times is not None and (self._doubt is None or self.calendar.order):
            *earlier, last = self._waiting
            self.blocks += [self._typed(jobs, self._known_times(jobs)) for jobs in earlier]
            self.blocks.append(self._typed(last, times))
            self._waiting, self._doubt = [], None

    def finish(self) -> None:
        if self._doubt:
            raise self._doubt

    def _jobs(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Without steps, and without what is not a row of sacct's."""
        filled = [pl.col(name) != "" for name in _NEVER_ON_STEPS if name in cells]
        cells = cells.with_columns(owned=pl.any_horizontal(filled) if filled else pl.lit(False))
        cells = cells.hstack(self._ids(cells))
        if "State" in cells:
            cells = cells.with_columns(state=by_value(cells["State"], state_of, STATE))
            readable, why, shown = cells["state"].is_not_null(), "State is none of Slurm's", "State"
        else:
            cells = cells.with_columns(state=pl.lit("UNKNOWN", STATE))
            shown = next(name for name in ("JobID", "JobIDRaw", cells.columns[1]) if name in cells)
            readable = cells[shown].str.contains("^[0-9]" if "JobID" in shown else "")
            why = f"{shown} is not a job's id"
        steps = cells["step"] & (readable | cells["number"].is_not_null())
        self._ledger.unreadable(why, cells.select("line", shown).filter(~readable & ~steps))
        self._ledger.counts["steps"] += int(steps.sum())
        if "JobName" in cells and steps.any():
            named = cells.select("number", "task", "JobName").filter(steps)
            named = named.select(
                "number", "task", program=applications.known_program(named["JobName"])
            )
            self.programs.append(named.drop_nulls())
        keep = readable & ~steps
        return cells if keep.all() else cells.filter(keep)

    def _ids(self, cells: pl.DataFrame) -> pl.DataFrame:
        column = next((name for name in ("JobID", "JobIDRaw") if name in cells), None)
        if column is None:
            unknown = job_ids.parsed(pl.repeat("", cells.height, eager=True))
            step = pl.col("JobName").is_in(["batch", "extern"]) if "JobName" in cells else False
            unowned = ~pl.col("owned") & pl.col("owned").any()
            return unknown.with_columns(cells.select(step=unowned | step))
        ids = cells[column]
        if self._ids_are_numbers is None:
            self._ids_are_numbers = job_ids.look_like_numbers(ids.filter(cells["owned"]))
        if self._ids_are_numbers:
            restored = pl.when("owned").then(job_ids.restored(pl.col(column))).otherwise(column)
            ids = cells.select(restored).to_series()
        return job_ids.parsed(ids)

    def _times(self, jobs: pl.DataFrame) -> dict[str, pl.Series] | None:
        """None while the order of day and month matters and is unknown."""
        order = self.calendar.order
        readings = {name: self.calendar.read(jobs[name]) for name in _TIMES if name in jobs}
        unsure = [(name, read.ambiguous) for name, read in readings.items() if read.ambiguous.any()]
        if order or not unsure:
            return {name: reading.seconds for name, reading in readings.items()}
        self.calendar.order = self.calendar.order or self._order_by_elapsed(jobs)
        if self.calendar.order:
            return self._known_times(jobs)
        line, example = jobs.filter(unsure[0][1]).select("line", unsure[0][0]).row(0)
        self._doubt = self._doubt or AmbiguousDate(f"{self._name}, line {line}", example)
        return None

    def _known_times(self, jobs: pl.DataFrame) -> dict[str, pl.Series]:
        return {name: self.calendar.read(jobs[name]).seconds for name in _TIMES if name in jobs}

    def _order_by_elapsed(self, jobs: pl.DataFrame) -> str | None:
        """A job that runs past midnight has the right length in only one order."""
        if "Start" not in jobs or "End" not in jobs:
            return None
        agreeing = {}
        for order in ("dmy", "mdy"):
            start, end = (self.calendar.read(jobs[name], order).seconds for name in _TIMES[2:])
            agreeing[order] = ((end - start - _best(jobs, _ELAPSED)).abs() < 120).sum()
        return max(agreeing, key=agreeing.__getitem__) if len(set(agreeing.values())) > 1 else None

    def _typed(self, jobs: pl.DataFrame, times: dict[str, pl.Series]) -> pl.DataFrame:
        if not self.calendar.has_minutes:
            times = {name: seconds.clear(len(seconds)) for name, seconds in times.items()}
        if "User" not in jobs and "UID" in jobs:
            jobs = jobs.with_columns(User="UID")
        runs = jobs.select("number", "task", "state", "owned").with_columns(
            *(pl.lit(times.get(name), pl.Int64).alias(name.lower()) for name in _TIMES),
            elapsed=_best(jobs, _ELAPSED),
            limit=_best(jobs, _LIMIT),
            nodes=_best(jobs, _NODES),
            gpus=_best(jobs, _GPUS),
        )
        start, end, elapsed = pl.col("start"), pl.col("end"), pl.col("elapsed")
        span = pl.when(end >= start).then(end - start).cast(pl.Int32, strict=False)
        runs = runs.with_columns(elapsed.fill_null(span))
        runs = runs.with_columns(started=_started(jobs, runs))
        self._note_faults(jobs, runs)
        ended = ~pl.col("state").is_in(["RUNNING", "SUSPENDED", "PENDING"])
        return (
            runs.with_columns(
                start=pl.when("started").then(start.fill_null(end - elapsed)),
                end=end.fill_null(pl.when(ended).then(start + elapsed)),
                ready=pl.min_horizontal(
                    pl.max_horizontal("submit", "eligible"), pl.when("started").then(start)
                ).pipe(
                    lambda ready: pl.when(pl.coalesce("submit", "eligible").is_not_null()).then(
                        ready
                    )
                ),
            )
            .drop("eligible")
            .hstack(_labels(jobs, self._names))
        )

    def _note_faults(self, jobs: pl.DataFrame, runs: pl.DataFrame) -> None:
        def note(fact: str, columns: list[str], empty: tuple[str, ...], what: str) -> None:
            column = next((name for name in columns if name in jobs), None)
            if column and runs[fact].null_count():
                lost = runs[fact].is_null() & runs["started"] & ~jobs[column].is_in(empty)
                self._ledger.trouble(what.format(column), jobs.select("line", column).filter(lost))

        for name in _TIMES:
            note(name.lower(), [name], NO_TIME, "kept, but {} is not a date with a time of day")
        hours = "counted, but without {}, since {{}} cannot be read; {}"
        note("elapsed", list(_ELAPSED), (), hours.format("hours", _TWO_PARTS))
        note("nodes", list(_NODES), (), hours.format("node-hours", _CUT))
        note("gpus", list(_GPUS), (), hours.format("GPU-hours", _CUT))
        note(
            "limit",
            list(_LIMIT),
            durations.NO_LIMIT,
            f"kept, but {{}} cannot be read; {_TWO_PARTS}",
        )
        lost_id = "kept, but repeats and requeues cannot be seen, since {} was rounded or cut off"
        note("number", ["JobID", "JobIDRaw"], (), lost_id)


def _best(jobs: pl.DataFrame, sources: _Sources) -> pl.Series:
    values = pl.repeat(None, jobs.height, dtype=pl.Int32, eager=True)
    for column, read in sources.items():
        if column in jobs and values.null_count() == jobs.height:
            values = read(jobs[column])
        elif column in jobs and len(unknown := values.is_null().arg_true()):
            values = values.scatter(unknown, read(jobs[column].gather(unknown)))
    return values


def _started(jobs: pl.DataFrame, runs: pl.DataFrame) -> pl.Series:
    """Older Slurms give a job that was cancelled in the queue a Start, but no resources."""
    never = runs["state"] == "PENDING"
    if "Start" in jobs:
        never |= jobs["Start"].is_in(NO_TIME)
    if "NodeList" in jobs:
        never |= jobs["NodeList"].is_in(["None assigned", "None assi+"])
    if "AllocTRES" in jobs:
        never |= jobs["AllocTRES"] == ""
    elif "NodeList" not in jobs:
        never |= runs["state"].is_in(["CANCELLED", "DEADLINE", "REVOKED"]) & (runs["elapsed"] == 0)
    return (runs["elapsed"] > 0).fill_null(False) | ~never.fill_null(False)


def _labels(jobs: pl.DataFrame, names: applications.Names) -> pl.DataFrame:
    """Names are too many to keep: an interrupted job's stays, and the others' hashes."""
    jobs = jobs.with_columns(pl.lit("").alias(n) for n in (*_LABELS, "JobName") if n not in jobs)
    flags = pl.col("Flags") if "Flags" in jobs else pl.lit(None, pl.String)
    labels = jobs.select(
        *(pl.col(name).cast(pl.Categorical).alias(name.lower()) for name in _LABELS),
        example=pl.when(pl.col("state").is_in(INTERRUPTED)).then("JobName").cast(pl.Categorical),
        backfilled=flags.str.contains("SchedBackfill", literal=True),
    )
    return labels.hstack(names.read(jobs["JobName"]))
