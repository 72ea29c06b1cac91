"""Ordinary users' jobs, under Slurm and by hand."""

import pytest

from tests.multinode.group import PROGRAMS
from tests.site.job import MARKS

pytestmark = MARKS


def test_pytorch_meets_its_limit_on_one_node_and_loses_power_on_the_other(vms, new_job):
    job = new_job("train.py").submit("--time=60", "--mem=2G", "--grace=4m")  # Emulation is slow.
    first = job.reach(0)
    vms.head.run(f"scontrol update NodeName={first.name} State=DRAIN Reason=test")
    job.run_out_of_time(270)
    job.wait_for("continuing", "err")
    assert job.show(vms.head)["checkpoints"][0]["reason"] == "deadline"
    second = job.reach(1)
    assert second is not first
    job.checkpoint(second)
    job.reach(2)
    second.cut_power()
    vms.boot(first, first.hardware)
    job.wait_for("continuing", "err", 2)
    job.finishes()
    assert job.read("paused-2") == f"{first.name}\n"


def test_what_it_holds_moves_with_it_and_outlasts_a_restart_of_the_agent(vms, new_job):
    job = new_job("holder.py", "deleted", "locks", "tmp", "pool").submit()
    job.requeue_away_from(first := job.reach(0))
    job.wait_for("continuing", "err")
    second = job.reach(1)
    assert second is not first
    for name in ("flock", "lockf"):
        assert job.shell(first, f"flock --nonblock {name} true", check=False).returncode == 1
    job.checkpoint(second)
    assert "restored in isolation" in job.shell(second, f"reprise drill --stored {job.name}").stdout
    second.run("systemctl restart reprise-agent")
    job.reach(2)
    vms.boot(first, first.hardware)
    job.requeue_away_from(second)
    job.wait_for("continuing", "err", 2)
    job.finishes()
    assert job.slurm("RestartCnt") == "2"
    left = vms.head.run(f"ls -A /srv/home/alice/{job.name}").stdout.split()
    assert [name for name in left if name.startswith((".", "link_remap"))] == []


def test_the_new_allocation_limits_its_devices_and_memory(vms, new_job):
    vms.head.run("sbatch -w n2 --gres=gpu:1 -o /dev/null --wrap 'sleep 3600'", "alice")
    vms.head.run("until squeue -h -t R -w n2 | grep -q .; do sleep 1; done")
    vms.head.run("scontrol update NodeName=n2 State=DRAIN Reason=test")
    job = new_job("limited.py").submit("--gres=gpu:1", "--mem=400M")
    job.reach(0)
    vms.head.run("scontrol update NodeName=n2 State=RESUME")
    job.requeue_away_from(vms.nodes[0])
    job.wait_for("continuing", "err").write("go")
    assert job.ends() == "OUT_OF_MEMORY"
    assert job.read("out") == "0 [True, False] True\n1 [False, True] True\n"
    assert job.read("starts") == "x"


def test_a_job_on_both_nodes(vms, new_job):
    job = new_job("holder.py")
    job.write("ring.py", (PROGRAMS / "ring.py").read_text())
    job.command = "sh -c 'exec python3 ring.py $SLURM_PROCID 2'"
    job.submit("--nodes=2", "--ntasks-per-node=1", "--grace=90s", launcher="srun")
    job.wait_for("\n", "log-1", 20)
    job.run_out_of_time(150)
    job.wait_for("continuing", "err")
    job.wait_for("\n", "log-1", job.read("log-1").count("\n") + 200).write("go")
    assert job.ends() == "COMPLETED"
    assert sorted(job.read("out").splitlines()) == ["rank 0 heard 1 True", "rank 1 heard 0 True"]
    for rank in range(2):
        assert job.read(f"starts-{rank}") == "x"
        lines = job.read(f"log-{rank}").split()
        assert lines == list(map(str, range(len(lines))))


def test_a_user_with_no_site_agent(vms, new_job):
    hidden = """unshare --mount sh -ec 'mount -t tmpfs none /etc/reprise; exec "$@"' sh"""
    job = new_job("holder.py", "deleted", "locks", "log")
    for step, node in enumerate(vms.nodes):
        job.start(node, under=hidden).reach(step)
        node.run(f"pkill --oldest --uid alice --full '_reprise run --name {job.name}'")
        assert job.ends() == "85"
    job.start(vms.nodes[0], under=hidden).finishes()
    vms.head.run(f"test -d /srv/home/alice/.local/state/reprise/store/*/{job.name}")


@pytest.mark.parametrize("seconds", [-120, 120], ids=["ahead", "behind"])
def test_a_file_server_whose_clock_differs(vms, new_job, seconds):
    """The job's own later lines go, and another's that follow its death stay."""
    node, job = vms.nodes[0], new_job("holder.py", "log")
    node.run(f"date --set='{seconds} seconds'")
    try:
        job.start(node).reach(0)
        job.checkpoint(node)
        job.reach(1)
        job.kill(node)
        if seconds > 0:
            job.shell(vms.head, "sleep 3; echo other >>log")
        job.start(node).finishes()
    finally:
        node.run(f"date --set='{-seconds} seconds'")
    own = "line\n"
    assert job.read("log") == (own * 4 if seconds < 0 else f"{own}other\n{own * 3}")
