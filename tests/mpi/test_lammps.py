"""A real program under `srun`, held against Slurm's own."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.multinode.test_slurm import MELT
from tests.slurm.batch import new_desk, own_partition, reprise_submit, submit

pytestmark = pytest.mark.mpi

SCRIPT = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --time=10
printf x >>starts
OMPI_MCA_mpi_yield_when_idle=1 srun --mpi=pmix lmp -in melt.in -log none
"""


def _desk(cluster):
    desk = new_desk(cluster)
    desk.write("melt.in", MELT)
    desk.write("wait.sh", "until [ -e go-$1 ]; do sleep 0.2; done")
    desk.write("go-40")
    return desk


def test_it_is_requeued_on_two_nodes():
    with Cluster(REPRISE, own_networks=True) as cluster:
        desk, plain_desk = _desk(cluster), _desk(cluster)
        refused = ["reprise", "sbatch", "-n2", "--wrap=srun --mpi=cray_shasta lmp"]
        assert "the MPI type cray_shasta" in desk.run(refused, check=False).stderr
        job = reprise_submit(cluster, SCRIPT, own_partition(cluster, desk, "n1,n2"), desk=desk)
        assert job.id == "1"
        job.wait_for("step 20:", "energies").send_next_to("n[2-3]")
        job.control("requeue", job.id)
        plain_desk.write("go-20")
        job.restarted()
        plain = submit(cluster, SCRIPT, desk=plain_desk)
        job.continued().desk.write("go-20")
        job.ends(restarts=1)
        plain.ends()
        for result in ("energies", "final.data"):
            assert job.read(result) == plain.read(result) != ""
        assert (job.read("starts"), job.read("out").count("LAMMPS (")) == ("x", 1)
        assert "on 2 procs" in job.read("out")
