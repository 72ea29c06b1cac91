"""Asking sacct for a history, one day at a time.

slurmdbd builds a whole answer in memory, and sites cap a query's range (MaxQueryTimeRange). A job
that runs over several days is in the answer for each, and the merge counts it once.
"""

import contextlib
import io
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import track

from reprise_advisor import unpacking
from reprise_advisor.cells.moments import DAY
from reprise_advisor.exports.fields import COMMAND, EXPORTED
from reprise_advisor.exports.history import History, HistoryReader
from reprise_advisor.exports.text import BLOCK
from reprise_core.options.trial import TrialOptions
from reprise_proto.errors import Cause, RepriseError
from reprise_shim.job_env import job_variables

_QUERY_SECONDS = 600
_REST = 0.5
"""After a query, the database is left alone for this share of the time that it took."""


def ask_sacct(options: TrialOptions) -> History:
    reader = HistoryReader(options.replace(delimiter=None, format=None))
    with unpacking.writing(options.save) if options.save else contextlib.nullcontext() as saved:
        for answers in _batches(_answers(options.last)):
            if saved:
                saved.write(answers)
            reader.read("sacct", io.StringIO(answers))
    return reader.finish("what sacct shows you")


def _batches(answers: Iterator[str]) -> Iterator[str]:
    batch = ""
    for answer in answers:
        batch += answer
        if len(batch) > BLOCK:
            yield batch
            batch = ""
    if batch:
        yield batch


def _answers(seconds: float) -> Iterator[str]:
    # The launcher hides from Python the LD_LIBRARY_PATH that a site's sacct may need.
    variables = job_variables() if sys.platform == "linux" else dict(os.environ)
    variables = {
        name: value for name, value in variables.items() if not name.startswith("SLURM_JSON")
    }
    variables["SLURM_TIME_FORMAT"] = "standard"
    now = int(time.time()) + 1
    console = Console(stderr=True)
    starts = range(now - round(seconds), now, DAY)
    for start in track(
        starts, "Asking sacct", console=console, transient=True, disable=not console.is_terminal
    ):
        began = time.monotonic()
        yield _query(start, min(start + DAY, now), variables)
        time.sleep(_REST * (time.monotonic() - began))


def _query(start: int, end: int, variables: dict[str, str]) -> str:
    first, last = (time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(t)) for t in (start, end))
    argv = [
        *("sacct", "--allusers", "--allocations", "--duplicates", "--parsable2"),
        *(f"--starttime={first}", f"--endtime={last}", f"--format={EXPORTED}"),
    ]
    try:
        done = subprocess.run(
            argv,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_QUERY_SECONDS,
        )
    except OSError as error:
        raise RepriseError(
            f"no file was named, and sacct cannot be run here: {error.strerror}.",
            f"Export on the cluster, and name the file: {COMMAND} > jobs.txt",
            Cause.NOT_FOUND,
        ) from None
    except subprocess.TimeoutExpired:
        raise RepriseError(
            f"sacct did not answer for {first} to {last} in {_QUERY_SECONDS} s.",
            "Try again when the database is less busy.",
            Cause.DEADLINE_EXCEEDED,
        ) from None
    said = done.stderr.decode(errors="replace").strip()
    # Some versions exit with 0 when the database does not answer.
    if done.returncode or "error:" in said:
        raise RepriseError(
            f"sacct failed for {first} to {last}: {said or f'status {done.returncode}'}",
            "Check that `sacct --allusers` works here, or name an exported file.",
            Cause.UNAVAILABLE,
        )
    return done.stdout.decode(errors="replace")
