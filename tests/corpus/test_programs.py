"""Unmodified programs give the results of an uninterrupted run. CORPUS_SEED picks other moments."""

import pytest

from tests.corpus.ordeal import Case, assert_survives

pytestmark = [pytest.mark.corpus, pytest.mark.timeout(1200)]

QUICK = {
    "pipeline": Case("pipeline", "top.tsv"),
    "dataloader-fork": Case("dataloader", "train.log", ("fork",)),
}
SLOW = {
    "joblib": Case("joblib", "quantiles.csv"),
    "dataloader-spawn": Case("dataloader", "train.log", ("spawn",)),
    "torchrun": Case("torchrun", "rank-1.log"),
    "trainer": Case(
        "trainer",
        "out",
        varying_text=(r"'train_(runtime|\w+_per_second)': '.*?'", r"offline-run-[\w-]+"),
        # tracked.py extracts what these hold.
        varying_files=("wandb/*", "model/runs/*"),
    ),
    "gromacs": Case(
        "gromacs",
        "md.xtc",
        varying_text=(r"^Process ID:.*", r"\w+ \w+ +\d+ \d+:\d+:\d+ \d+", r"R E A L +C Y C[\s\S]*"),
        varying_files=("mdout.mdp", "md.tpr", "md.cpt"),
    ),
    "lammps": Case(
        "lammps",
        "melt.lammpstrj",
        varying_text=(r"^Loop time[\s\S]*?^Other .*", r"CPU = .*", r"^Total wall time.*"),
    ),
    "r": Case("r", "slopes.csv"),
    "java": Case("java", "primes.txt"),
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.slow] if name in SLOW else [])
        for name, case in (QUICK | SLOW).items()
    ],
)
def test_a_program_survives_evictions(case, desk, hosts):
    assert_survives(case, desk, hosts)
