"""Exports, merged into one history in which each run of a job appears once."""

import concurrent.futures
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import polars as pl

from reprise_advisor import unpacking
from reprise_advisor.cells.states import UNFINISHED
from reprise_advisor.exports import json_jobs, repeats, text
from reprise_advisor.exports.fields import COMMAND
from reprise_advisor.exports.layouts import NoHeader
from reprise_advisor.exports.ledger import KINDS, Ledger
from reprise_advisor.exports.runs import Runs
from reprise_advisor.exports.window import Window, window_of
from reprise_core.options.trial import TrialOptions
from reprise_proto.errors import Cause, RepriseError

_FACTS = {
    "JobID": ("JobID", "JobIDRaw"),
    "State": ("State",),
    "Elapsed": ("Elapsed", "ElapsedRaw", "Start+End"),
    "NNodes": ("AllocTRES", "NNodes", "AllocNodes", "NodeList", "ReqTRES"),
    "AllocTRES": ("AllocTRES", "AllocGRES", "ReqTRES"),
    "JobName": ("JobName",),
    "User": ("User", "UID"),
    "Account": ("Account",),
    "Partition": ("Partition",),
    "QOS": ("QOS",),
    "Cluster": ("Cluster",),
    "Submit": ("Submit", "Eligible"),
    "Start": ("Start", "End+Elapsed", "End+ElapsedRaw"),
    "Timelimit": ("Timelimit", "TimelimitRaw"),
    "Flags": ("Flags",),
}
"""For each fact, named after its usual column, the columns that can tell it."""


@dataclass
class History:
    runs: pl.DataFrame
    """Allocations, which have `started`, and the jobs that are still waiting."""
    facts: set[str]
    """Those that some file has."""
    ledger: Ledger

    def has(self, *facts: str) -> bool:
        return self.facts.issuperset(facts)

    def lacking(self, needs: Mapping[str, Sequence[str]]) -> list[str]:
        """Says which of the results that are the keys are missing for want of columns."""
        missing = {
            what: [fact for fact in facts if fact not in self.facts]
            for what, facts in needs.items()
        }
        lost = [f"{what} ({', '.join(facts)})" for what, facts in missing.items() if facts]
        cure = f"Export with: {COMMAND}"
        return [f"Left out for want of a column: {'; '.join(lost)}. {cure}"] if lost else []

    @functools.cached_property
    def window(self) -> Window | None:
        return window_of(self.runs)


def read_history(paths: Sequence[Path], options: TrialOptions) -> History:
    reader = HistoryReader(options)
    for path in paths:
        unpacking.read_each(path, reader.read)
    return reader.finish(", ".join(map(str, paths)))


class HistoryReader:
    def __init__(self, options: TrialOptions) -> None:
        self._options = options
        self._ledger = Ledger(options.anonymize)
        self._blocks: list[pl.DataFrame] = []
        self._programs: list[pl.DataFrame] = []
        self._facts: dict[str, set[str]] = {}
        self._passed_over: list[NoHeader] = []

    def read(self, name: str, file: TextIO) -> None:
        try:
            self._read(name, file)
        except NoHeader as error:
            if not isinstance(file, unpacking.Sheet):
                raise
            self._passed_over.append(error)  # Workbooks gather sheets of notes and charts.
            self._ledger.remark(
                f"{self._ledger.file} names no columns of sacct's, and is left out."
            )

    def _read(self, name: str, file: TextIO) -> None:
        options, ledger = self._options, self._ledger
        ledger.begin(name)
        before = ledger.counts.copy()
        start = file.read(text.BLOCK)
        if json_jobs.is_json(start):
            blocks = json_jobs.cells(name, start, file, ledger)
        else:
            blocks = text.TextExport(name, options.format, options.delimiter, ledger).cells(
                start, file
            )
        runs = Runs(name, options.dates, ledger)
        for cells in _one_ahead(blocks):
            facts = _facts_in(set(cells.columns))
            self._facts[ledger.file] = self._facts.get(ledger.file, facts) & facts
            if cells.height:
                runs.add(cells)
        runs.finish()
        added = ledger.counts - before
        count = sum(block.height for block in runs.blocks)
        if added["unreadable"] > added["steps"] + count:
            raise RepriseError(
                "\n".join([f"most of {name} cannot be read.", *ledger.notes()]),
                f"Check --format and --delimiter, or export it anew: {COMMAND}",
                Cause.INVALID_ARGUMENT,
            )
        if not (count or added["unreadable"]):
            ledger.remark(f"{ledger.file} holds {'only steps' if added['steps'] else 'no jobs'}.")
        if count and not runs.calendar.has_minutes:
            self._facts[ledger.file] -= {"Submit", "Start"}
        clock = repeats.clock_of(runs.calendar)
        self._blocks += [block.with_columns(clock=pl.lit(clock, pl.Int8)) for block in runs.blocks]
        self._programs += runs.programs

    def finish(self, source: str) -> History:
        ledger = self._ledger
        if not self._blocks:
            if self._passed_over:
                raise self._passed_over[0]
            raise RepriseError(
                f"there are no jobs in {source}.",
                f"Export them with: {COMMAND}",
                Cause.INVALID_ARGUMENT,
            )
        some, every = set.union(*self._facts.values()), set.intersection(*self._facts.values())
        for file, facts in self._facts.items():
            if missing := sorted(some - facts - {"Cluster"}):
                lacks = f"{file} lacks {', '.join(missing)}"
                ledger.remark(f"{lacks}, so its jobs are missing from the figures that need that.")
        runs = pl.concat(self._blocks, rechunk=False)
        self._blocks.clear()
        kinds = repeats.kinds(runs, every, ledger)
        for kind in set(KINDS) - {"unreadable"}:
            ledger.counts[kind] += int((kinds == kind).sum())
        waiting = (kinds == "never_started") & runs["state"].is_in(UNFINISHED)
        keep = (kinds == "allocations") | waiting
        # A column at a time, so that the table is never in memory twice.
        names = [name for name in runs.columns if name not in ("owned", "clock", "cluster")]
        runs = pl.DataFrame([runs.drop_in_place(name).filter(keep).rechunk() for name in names])
        runs = self._with_programs(runs)
        unknown = {"Elapsed": "elapsed", "NNodes": "nodes", "AllocTRES": "gpus"}
        started = runs["started"]
        some -= {
            fact
            for fact, column in unknown.items()
            if started.any() and not (started & runs[column].is_not_null()).any()
        }
        return History(runs, some, ledger)

    def _with_programs(self, runs: pl.DataFrame) -> pl.DataFrame:
        if not self._programs:
            return runs
        ids = ["number", "task"]
        programs = pl.concat(self._programs).unique(ids, keep="first")
        found = runs.select(ids).join(programs, ids, "left", maintain_order="left")["program"]
        return runs.with_columns(pl.col("program").fill_null(found))


def _one_ahead(blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Another thread splits the next block meanwhile. Polars lets both run."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(blocks, None))
        while (block := coming.result()) is not None:
            coming = pool.submit(lambda: next(blocks, None))
            yield block


def _facts_in(columns: set[str]) -> set[str]:
    return {
        fact
        for fact, ways in _FACTS.items()
        if any(columns.issuperset(way.split("+")) for way in ways)
    }
