"""Unmodified programs give the results of an uninterrupted run. CORPUS_SEED picks other moments."""

import pytest

from tests.corpus.ordeal import JOBS, Case, assert_survives
from tests.desk import WORKLOADS

pytestmark = [pytest.mark.corpus, pytest.mark.timeout(1200)]

QUICK = {
    "pipeline": Case("pipeline", "top.tsv"),
}
SLOW = {
    "dataloader-fork": Case("dataloader", "train.log", ("fork",)),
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
    "go": Case("go", "blocks.txt"),
    "node": Case("node", "keys.txt"),
    # What the cluster holds is queried at the end.
    "postgresql": Case("postgresql", "out", varying_files=("cluster/*", "server.log")),
    "sqlite": Case("sqlite", "out"),
    "jax": Case("jax", "out"),
    "lightning": Case("lightning", "out"),
    "dask": Case("dask", "out"),
    "scikit-learn": Case("scikit-learn", "out"),
    "make": Case("make", "progress"),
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


@pytest.mark.slow
def test_pytorch_in_apptainer_survives_evictions(desk, hosts, images):
    desk.env["TESTBED_IMAGES"] = images
    assert_survives(Case("apptainer", "results/train.log"), desk, hosts)


@pytest.mark.slow
def test_dataloader_workers_need_no_administrator(no_site, new_desk):
    desk, elsewhere = new_desk(no_site.hosts["a"]), no_site.hosts["b"]
    desk.write("job_train.py", (JOBS / "dataloader/train.py").read_text())
    job = ["bash", "-ec", f"printf x >>starts; {WORKLOADS}/bin/python job_train.py 2 fork"]
    desk.start(job).wait_for("0 20 ").evict()
    desk.at(elsewhere).start(job).wait_for("1 20 ").evict()
    desk.start(job).expect(0)
    desk.assert_continued(job)
