"""`--notify` across nodes, under each launcher."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE, WORKLOADS
from tests.slurm.batch import Stories, reprise_submit

pytestmark = [pytest.mark.multinode, pytest.mark.slow, pytest.mark.xdist_group("multinode-notify")]
story = Stories()
TORCHRUN = (
    f"srun -n2 {WORKLOADS}/bin/torchrun --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d"
    " --rdzv-endpoint=$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID))"
)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(REPRISE, own_networks=True) as cluster:
        yield cluster


def _saves_together(cluster, line, signal):
    script = f"{line.format(f'rank.py 4 {signal}')}\necho evaluated"
    options = ("--notify", signal, "--grace=2m", "-N2", "--ntasks-per-node=2", "--time=10")
    job = reprise_submit(cluster, script, *options).wait_for("from zero", times=4)
    job.run_out_of_time(120)
    job.restarted().wait_for("from saved", times=4).desk.write("go")
    job.ends(restarts=1)
    assert [job.read(f"state-{rank}") for rank in range(4)] == ["1"] * 4
    assert job.read("out").count("evaluated") == 1
    return job


@story
def torchrun_would_die_of_the_signal(cluster):
    _saves_together(cluster, f"{TORCHRUN} {{}}", "USR1")


@story
def srun_and_torchrun_would_kill_the_ranks_for_it(cluster):
    _saves_together(cluster, f"{TORCHRUN} {{}}", "TERM")


@story
def a_shell_around_each_rank_does_not_go_on(cluster):
    job = _saves_together(cluster, "srun -K bash -c 'python3 {}; echo later'", "USR1")
    assert job.read("out").count("later") == 4


@story
def mpirun_would_kill_the_ranks_for_it(cluster):
    _saves_together(cluster, "mpirun --bind-to none python3 {}", "TERM")


test_story = story.test()
