"""`reprise sbatch`."""

import inspect
import sys
from pathlib import Path

import typer

from reprise_cli import report

CONTEXT = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "allow_interspersed_args": False,
    "help_option_names": [],
}


def sbatch() -> None:
    """Submit an unmodified batch script: reprise sbatch [OPTIONS] SCRIPT [ARGS]

    The whole script is checkpointed before its time limit, requeued and continued. OPTIONS are all
    those of sbatch, and these, which may also stand in #REPRISE lines among the #SBATCH lines:
    """
    from reprise_shim.slurm import flags, submission

    # As typed: most of them are not ours to parse.
    words = sys.argv[sys.argv.index("sbatch") + 1 :]
    if words[:1] == [submission.IN_JOB] and len(words) >= 5:
        from reprise_shim.slurm import batch

        raise typer.Exit(batch.run(Path(words[1]), words[2:]))
    if not submission.asks_for_help(words):
        raise typer.Exit(submission.submit(words))
    print(inspect.getdoc(sbatch), end="\n\n")
    report.print_table([("", *row) for row in flags.described()])
