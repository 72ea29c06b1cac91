"""Unmodified scripts on two of three nodes, each of which has a network of its own."""

from pathlib import Path

import pytest

from testbed import Cluster
from tests.desk import REPRISE, WORKLOADS
from tests.slurm import conftest
from tests.slurm.batch import Stories, new_desk, own_partition, reprise_submit, submit

pytestmark = [pytest.mark.multinode, pytest.mark.slow, pytest.mark.xdist_group("multinode-slurm")]
story = Stories()
release = conftest.release


@pytest.fixture(scope="module")
def cluster(release):
    with Cluster(REPRISE, release=release, own_networks=True) as cluster:
        yield cluster


def _beside_a_plain_run(cluster, script, files):
    """The job, and one without Reprise that nothing holds up."""
    desk, plain = new_desk(cluster), new_desk(cluster)
    for each in (desk, plain):
        each.env["PATH"] = f"{WORKLOADS}/bin:{cluster.login.search_path}"
        for name, text in files.items():
            each.write(name, text)
    for step in (20, 40):
        plain.write(f"go-{step}")
    partition = own_partition(cluster, desk, "n1,n2")
    return reprise_submit(cluster, script, partition, desk=desk), submit(
        cluster, script, desk=plain
    )


def _evict_twice(job, file, marks):
    """Both parts change their node at the first move, and one at the second."""
    for count, (step, nodes) in enumerate(((20, "n[2-3]"), (40, "n[1,3]")), start=1):
        job.wait_for(marks.format(step), file).send_next_to(nodes)
        job.run_out_of_time()
        job.continued(count)
        assert job["NodeList"] == nodes
        job.desk.write(f"go-{step}")
    job.ends(restarts=2)


TRAINING = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --time=10
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n1)
address=$(srun --nodes=1 --ntasks=1 -w "$head" hostname --ip-address)
srun torchrun --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \\
    --rdzv-endpoint="$address:29500" ddp.py
srun -l hostname | sort >hosts
"""


@story
def torchrun_is_evicted_twice(cluster):
    files = {"ddp.py": (Path(__file__).with_name("programs") / "ddp.py").read_text()}
    job, plain = _beside_a_plain_run(cluster, TRAINING, files)
    _evict_twice(job, "out", "step {}:")
    plain.ends()
    for result in ("out", "weights-0", "weights-1"):
        assert job.read(result) == plain.read(result) != ""
    assert job.read("starts") == "xx"
    assert job.read("hosts") == "0: n1\n1: n2\n"


SIMULATION = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --time=10
printf x >>starts
mpirun --bind-to none --mca mpi_yield_when_idle 1 lmp -in melt.in -log none
"""
MELT = """units lj
lattice fcc 0.8442
region box block 0 8 0 8 0 8
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 3.0 1
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix motion all nve
variable stage index 20 40
label stage
run 20
print "step ${stage}: $(pe:%.12f)" append energies
shell sh wait.sh ${stage}
next stage
jump SELF stage
run 20
write_data final.data
"""


@story
def lammps_under_mpirun_is_evicted_twice(cluster):
    files = {"melt.in": MELT, "wait.sh": "until [ -e go-$1 ]; do sleep 0.2; done"}
    job, plain = _beside_a_plain_run(cluster, SIMULATION, files)
    _evict_twice(job, "energies", "step {}:")
    plain.ends()
    for result in ("energies", "final.data"):
        assert job.read(result) == plain.read(result) != ""
    assert job.read("starts") == "x"
    assert job.read("out").count("LAMMPS (") == 1
    assert "on 2 procs" in job.read("out")


test_story = story.test()
