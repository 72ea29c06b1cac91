"""What the store knows of checkpoints, from `reprise ls --json`, so that a laptop needs no key."""

from pathlib import Path
from typing import Annotated, Any, TextIO

import polars as pl
from pydantic import BaseModel, Field, ValidationError

from reprise_advisor import unpacking
from reprise_advisor.cells import job_ids
from reprise_proto.errors import Cause, RepriseError

COMMAND = "reprise ls --all-users --json"

_SCHEMA = {"id": pl.String, "taken": pl.Int64, "seconds": pl.Float64, "used": pl.Float64}
_Seconds = Annotated[float, Field(ge=0, lt=1e12)]


class _Checkpoint(BaseModel):
    seconds: _Seconds


class _Job(BaseModel):
    job_id: str | None = None
    seconds_used: _Seconds = 0
    checkpoints: list[_Checkpoint]
    checkpoints_taken: int = Field(default=0, ge=0, lt=2**32)
    checkpoint_seconds: _Seconds = 0

    def tally(self) -> tuple[str | None, int, float, float]:
        """A record from before the tally has only the checkpoints that it still keeps."""
        if self.checkpoints_taken:
            return self.job_id, self.checkpoints_taken, self.checkpoint_seconds, self.seconds_used
        seconds = sum(checkpoint.seconds for checkpoint in self.checkpoints)
        return self.job_id, len(self.checkpoints), seconds, self.seconds_used


class _Listing(BaseModel):
    jobs: list[_Job]


def read_checkpoints(path: Path) -> pl.DataFrame:
    """For each Slurm job: how many were `taken`, in how many `seconds`, of the seconds `used`."""
    jobs: list[_Job] = []

    def read(name: str, file: TextIO) -> None:
        try:
            jobs.extend(_Listing.model_validate_json(file.read()).jobs)
        except ValidationError as error:
            first = error.errors()[0]
            why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
            raise RepriseError(
                f"{name} is not a listing of a store ({why}).",
                f"Make one on the cluster, as root: {COMMAND} > FILE",
                Cause.INVALID_ARGUMENT,
            ) from None

    unpacking.read_each(path, read)
    table = pl.DataFrame([job.tally() for job in jobs if job.job_id], _SCHEMA, orient="row")
    return table.hstack(job_ids.parsed(table["id"])).drop_nulls()


def of_runs(store: pl.DataFrame, runs: pl.DataFrame) -> dict[str, Any] | None:
    """None if the store knows none of these jobs."""
    own = store.join(runs, ["number", "task"], "semi")
    taken, seconds, used = own["taken", "seconds", "used"].sum().row(0)
    if own.is_empty():
        return None
    return {
        "jobs": own["id"].n_unique(),
        "count": taken,
        "mean_seconds": seconds / taken if taken else None,
        "every_seconds": used / taken if taken else None,
    }
