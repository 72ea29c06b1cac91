"""`reprise sbatch`."""

import sys
from pathlib import Path

import typer

CONTEXT = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "allow_interspersed_args": False,
}


def sbatch() -> None:
    """Submit an unmodified batch script: reprise sbatch [OPTIONS] SCRIPT [ARGS]

    The whole script is checkpointed before its time limit, requeued and continued. OPTIONS are
    those of sbatch and of `reprise run`, in any order.
    """
    from reprise_shim.slurm import submission

    words = sys.argv[
        sys.argv.index("sbatch") + 1 :
    ]  # As typed: most of them are not ours to parse.
    if words[:1] != [submission.IN_JOB] or len(words) < 5:
        raise typer.Exit(submission.submit(words))

    from reprise_shim.slurm import batch

    raise typer.Exit(batch.run(Path(words[1]), words[2:]))
