"""The stand-in `srun` across nodes, held against Slurm's own."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.slurm import conftest
from tests.slurm.batch import Stories, new_desk, own_partition, reprise_submit, submit

pytestmark = [pytest.mark.multinode, pytest.mark.slow, pytest.mark.xdist_group("multinode-srun")]
story = Stories()
release = conftest.release


@pytest.fixture(scope="module")
def cluster(release):
    with Cluster(REPRISE, release=release, own_networks=True) as cluster:
        yield cluster


STEPS = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2 --nodelist=n1,n2 --time=10
tell='echo $(hostname) $SLURMD_NODENAME $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS \\
    $SLURM_NNODES $SLURM_GTIDS $SLURM_STEP_TASKS_PER_NODE $MINE $(umask) $(ulimit -s) ${PWD##*/}'
export MINE=mine; umask 027; ulimit -s 4000; mkdir work; cd work
for options in '' '-m cyclic' '-N1 -n2 -w n2' '-n2 --ntasks-per-node=1' '-N1 -n1 -r1'; do
    srun $options sh -c "$tell" | sort
done
srun -l -o both.txt sh -c 'echo out; echo error >&2'
srun -e each-%t-%n.txt sh -c 'echo $SLURM_PROCID >&2'
sort both.txt; grep . each-*
seq 100000 | srun -N1 -n1 -w n2 cat | cksum
srun sh -c 'exit $SLURM_PROCID' 2>/dev/null; echo "status $?"
srun -K sh -c '[ $SLURM_PROCID = 3 ] && exit 1; exec sleep 600' 2>/dev/null || echo ended
srun -N1 -n1 -w n2 sh -c 'trap "echo told; exit" USR1; touch up; while :; do sleep 0.1; done' &
until [ -e up ]; do sleep 0.1; done; kill -USR1 $!; wait
"""


@story
def steps_are_laid_out_and_wired_as_slurms(cluster):
    job, plain = reprise_submit(cluster, STEPS), submit(cluster, STEPS)
    for each in (job, plain):
        each.ends()
    assert job.read("out") == plain.read("out")
    assert job.read("out").endswith("status 3\nended\ntold\n")
    assert job.listed()[0]["state"] == "finished"


PACKED = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gres=gpu:1 --time=10
for task in a b c; do
    srun -N1 -n1 --exclusive -o $task.out bash hold.sh $task &
done
wait
srun -l bash -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_RESTART_COUNT' | sort
"""
HOLD = """echo $SLURMD_NODENAME >>nodes; echo before
env -u CUDA_VISIBLE_DEVICES sh -c 'until [ -e go ]; do sleep 0.2; done'; echo after"""


@story
def small_steps_fill_both_nodes_and_follow_their_gpus(cluster):
    desk = new_desk(cluster)
    desk.write("hold.sh", HOLD)
    neighbour = cluster.sbatch("sleep infinity", "--gres=gpu:1", "--nodelist=n3", user="bob")
    cluster.wait_for_state(neighbour, "RUNNING")
    job = reprise_submit(cluster, PACKED, own_partition(cluster, desk, "n1,n2"), desk=desk)
    job.until(lambda: sorted(job.read("nodes").split()) == ["n1", "n2"], "a task on each node")
    job.send_next_to("n2,n3")
    job.run_out_of_time()
    job.continued().desk.write("go")
    job.ends(restarts=1)
    assert len(job.read("nodes").split()) == 3
    assert {job.read(f"{task}.out") for task in "abc"} == {"before\nafter\n"}
    assert job.read("out") == "0: n1 0 1\n1: n2 1 1\n"


HELD = "#SBATCH -N2 --time=10\nsrun sh -c 'echo up; until [ -e go ]; do sleep 0.2; done'\necho done"


@story
def an_administrators_requeue_saves_every_part(cluster):
    job = reprise_submit(cluster, HELD).wait_for("up", times=2)
    job.control("requeue", job.id)
    job.continued().desk.write("go")
    job.ends(restarts=1)
    assert job.read("out") == "up\nup\ndone\n"


@story
def scancel_stops_every_part(cluster):
    job = reprise_submit(cluster, HELD).wait_for("up", times=2)
    job.cancel()
    job.ends("CANCELLED", 0)
    assert not job.listed()[0]["checkpoints"]


test_story = story.test()
