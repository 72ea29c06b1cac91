"""One side of a trial, before or after: its window, and the candidates' work in it."""

import polars as pl

from reprise_advisor import chains, usage
from reprise_advisor.cells.moments import DAY
from reprise_advisor.cells.states import UNFINISHED
from reprise_advisor.exports.fields import COMMAND
from reprise_advisor.exports.history import History
from reprise_proto.errors import Cause, RepriseError

Who = tuple[str, str | None]
"""An application, and its user unless it is everybody's."""


class Side:
    def __init__(self, name: str, history: History, candidates: list[Who], within: float) -> None:
        if history.window is None:
            raise RepriseError(
                f"{name} has no times, so how long a period it covers is unknown.",
                f"Export it with: {COMMAND}",
                Cause.INVALID_ARGUMENT,
            )
        self.name, self.history, self.window = name, history, history.window
        self.months = self.window.days / 30
        index = pl.coalesce(
            *(pl.when(_is(*who)).then(number) for number, who in enumerate(candidates)),
            pl.lit(None, pl.Int32),
        )
        self.runs = history.runs.with_columns(candidate=index).drop_nulls("candidate")
        """The candidates', each with the index of its `candidate` and with its `chain`."""
        links = chains.links(self.runs if history.has(*chains.NEEDS) else self.runs.clear(), within)
        self.runs = self.runs.with_row_index("row").join(chains.members(links), "row", "left")
        self.runs = self.runs.with_columns(pl.col("chain").fill_null(pl.col("row")))
        self.chains = self._chains(within)

    def _chains(self, within: float) -> pl.DataFrame:
        """A chain is `open` if it runs or waits, or if there is still time for a resubmission."""
        state, end = pl.col("state"), pl.col("end")
        recent = usage.IS_INTERRUPTED & (end + within > self.window.end)
        return (
            self.runs.sort("chain", "place")
            .group_by("chain")
            .agg(
                pl.col("candidate").first(),
                began=pl.coalesce("submit", "ready").first(),
                completed=(state == "COMPLETED").last(),
                open=(state.is_in([*UNFINISHED, "REQUEUED"]) | recent).last().fill_null(False),
                seen=pl.coalesce(end, pl.col("start") + pl.col("elapsed")).max(),
            )
            .with_columns(
                day=pl.col("began") // DAY,
                seconds=pl.when("open")
                .then(pl.max_horizontal("seen", self.window.end))
                .otherwise("seen")
                - pl.col("began"),
            )
            .drop_nulls("seconds")
        )


def _is(application: str, user: str | None) -> pl.Expr:
    same = pl.col("application") == application
    return same if user is None else same & (pl.col("user") == user)
