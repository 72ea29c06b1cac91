"""Jobs with live NCCL under the real `reprise`, with real CRIU, as an ordinary user."""

import random
import time

import pytest

from testbed import Cluster, Site
from tests.desk import PYTHON, REPRISE, WORKLOADS
from tests.gpu.ranks import SUSPENDS, results, steps_in
from tests.gpu.standin import with_gpus
from tests.multinode.group import Group
from tests.slurm import batch

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]
at_the_site = pytest.mark.xdist_group("nccl-site")


@pytest.fixture(scope="module")
def hosts(standin):
    """Each with an address of its own."""
    with Site(REPRISE, agent_env=standin.env) as site:
        hosts = [site.add_host(name, own_network=True) for name in "ab"]
        with with_gpus(hosts, 8):
            yield hosts


@pytest.fixture
def desk(hosts, new_desk, standin):
    desk = new_desk(hosts[0])
    desk.env.update(standin.env)
    return desk


def ranks(standin, *options):
    return [PYTHON, str(standin.folder / "ranks.py"), ".", *options]


def go_on(running):
    running.wait_for(f"step {steps_in(running.out.read_text()) + 3}:")
    time.sleep(random.uniform(0, 0.05))
    return running


def assert_continued(desk, new_desk, command, count, out="out"):
    plain = new_desk(desk.host)
    output = plain.run([*command, f"--steps={steps_in(desk.read(out))}"], env=desk.env).stdout
    assert (desk.read(out), results(desk.folder)) == (output, results(plain.folder))
    assert desk.read("starts") == "x" * count


@at_the_site
@pytest.mark.parametrize(
    "env",
    [{"WORLD_SIZE": "1"}, pytest.param({"CUDA_VISIBLE_DEVICES": "0"}, marks=pytest.mark.slow)],
)
def test_one_rank_needs_no_flag(desk, hosts, standin, new_desk, env):
    """It makes new communicators after it has left the node whose address NCCL would remember."""
    command = ranks(standin, "--ranks=1", "--oddity=remake")
    go_on(desk.start(command, env=env)).evict()
    before = steps_in(desk.read("out"))
    running = desk.at(hosts[1]).start(command, env=env).wait_for(f"step {before + 100}:")
    desk.write("last")
    running.expect(0)
    assert_continued(desk, new_desk, command, 1)


@at_the_site
def test_several_ranks_are_not_slowed_unasked(desk, standin, new_desk):
    running = desk.start(command := ranks(standin, "--ranks=2"), env={"_REPRISE_NCCL": "1"})
    running.wait_to_say("Start it with --nccl")
    desk.write("last")
    running.expect(0)
    assert not (desk.folder / "p2p-disabled").exists()
    assert_continued(desk, new_desk, command, 2)


@at_the_site
def test_the_job_does_not_see_the_gate_and_cannot_lose_it(desk):
    script = "env | grep PRELOAD; env -i /bin/grep -c -m1 nccl.so /proc/self/maps"
    assert desk.reprise("run", "--", "sh", "-c", script).stdout == "1\n"


def programs():
    yield pytest.param(5, 4, SUSPENDS, 1, id="suspends")
    for seed in range(7):
        env = SUSPENDS if seed % 2 else {}
        yield pytest.param(seed, 2 + seed, env, 3, id=f"{2 + seed}-ranks", marks=pytest.mark.slow)


@at_the_site
@pytest.mark.parametrize(("seed", "count", "env", "moves"), [*programs()])
def test_a_random_program_on_two_nodes(desk, hosts, standin, new_desk, seed, count, env, moves):
    desk.env.update(env)
    group, command = Group(desk), ranks(standin, f"--seed={seed}", f"--ranks={count}")
    for move in range(moves + 1):
        group.parts = [
            group.start_part(
                hosts[(index + move) % 2],
                index,
                "--nccl",
                command=[*command, "--here", *map(str, range(index, count, 2))],
            )
            for index in range(2)
        ]
        go_on(group.parts[0])
        if move < moves:
            assert "gpu-nccl" in desk.at(hosts[move % 2]).checkpoint()["phases"]
            go_on(group.parts[0])
            group.evict(move % 2)
    desk.write("last")
    group.expect(0)
    assert_continued(desk, new_desk, command, count, "out-0")


def test_parts_whose_ranks_share_a_gpu_are_left_alone(standin, new_desk):
    """As two pods do that were given turns on one."""
    with Site(REPRISE, agent_env=standin.env) as site:
        hosts = [site.add_host(name, own_network=True) for name in "ab"]
        with with_gpus(hosts) as (one, other):
            other.uuids = one.uuids
            other.configure()
            (desk := new_desk(hosts[0])).env.update(standin.env)
            group, command = Group(desk), ranks(standin, "--ranks=2")
            group.parts = [
                group.start_part(host, index, "--nccl", command=[*command, f"--here={index}"])
                for index, host in enumerate(hosts)
            ]
            go_on(group.parts[0])
            assert "2 processes share 1 GPU" in desk.refused("checkpoint", desk.name)
            assert one.calls() == other.calls() == []
            go_on(group.parts[0])
            desk.write("last")
            group.expect(0)
            assert_continued(desk, new_desk, command, 2, "out-0")


TRAINING = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --time=60
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n1)
srun torchrun --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d \\
    --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$head:29500" ranks.py ddp
"""
CUTS, CUTS_TO_A_REQUEUE = 100, 25


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.timeout(3000)
def test_pytorch_on_two_nodes_is_cut_at_a_hundred_moments(standin, pytestconfig):
    with (
        Cluster(REPRISE, agent_env=standin.env, own_networks=True) as cluster,
        with_gpus(cluster.nodes),
    ):
        desk, plain = batch.new_desk(cluster), batch.new_desk(cluster)
        for each in (desk, plain):
            each.env |= standin.env | {"PATH": f"{WORKLOADS}/bin:{cluster.login.search_path}"}
            each.env |= {"PYTHONPATH": str(standin.folder), "GPU_CHECK_BACKEND": "torch_backend"}
            each.write(
                "ranks.py", (pytestconfig.rootpath / "benchmarks/gpu_check/ranks.py").read_text()
            )
            each.write("last", "99999999")
        partition = batch.own_partition(cluster, desk, "n1,n2")
        job = batch.reprise_submit(cluster, TRAINING, partition, "--nccl", desk=desk)
        for cut in range(1, CUTS + 1):
            job.wait_for(f"step {job.read('out').count('step ') + 2}:")
            time.sleep(random.uniform(0, 0.1))
            if cut % CUTS_TO_A_REQUEUE:
                node = cluster.hosts[job["BatchHost"]]
                taken = desk.at(node).json("checkpoint", job.name)["checkpoint"]
                assert "gpu-nccl" in taken["phases"]
            else:
                job.send_next_to("n[1,3]" if cut // CUTS_TO_A_REQUEUE % 2 == 0 else "n[2-3]")
                job.cancel("--batch", "--signal=TERM")
                job.continued(cut // CUTS_TO_A_REQUEUE)
        with (desk.folder / "last").open("r+") as last:
            last.write("00000001")
        job.ends(restarts=CUTS // CUTS_TO_A_REQUEUE)
        plain.write("last", str(job.read("out").count("step ")))
        uninterrupted = batch.submit(cluster, TRAINING, desk=plain)
        for step in range(1, job.read("out").count("step "), 100):  # Too many for one wait.
            uninterrupted.wait_for(f"step {step}:")
        uninterrupted.ends()
        assert job.read("out") == uninterrupted.read("out") != ""
        assert sorted(job.read("starts").split()) == ["0", "1"]
