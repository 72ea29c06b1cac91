"""Power, the file server and the quota fail under a running job."""

import contextlib
import time

from testbed.vm.guest import wait_for
from tests.site.job import MARKS

pytestmark = MARKS


def sequences(job, guest):
    return [each["sequence"] for each in job.show(guest)["checkpoints"]]


def in_background(job, node, verb):
    job.shell(node, f"(reprise {verb} {job.name}; echo $? >{verb}-status) &>{verb}-said &")


@contextlib.contextmanager
def quota(vms, spare_kb):
    used = "$(repquota /srv | awk '$1 == \"alice\" {print $3}')"
    vms.head.run(f"sync; setquota alice 0 $(({used} + {spare_kb})) 0 0 /srv")
    try:
        yield
    finally:
        vms.head.run("setquota alice 0 0 0 0 /srv")


def test_a_power_cut_in_mid_checkpoint(vms, new_job):
    job = new_job("holder.py", "ballast", "deleted", "log")
    job.submit("--max-bandwidth=500kB/s", "--every=never")
    node = job.reach(0)
    good = job.checkpoint(node)["sequence"]
    job.reach(2)
    in_background(job, node, "checkpoint")
    begun = f"ls /srv/shared/checkpoints/*/{job.name}/packs/{good + 1:08}-*"
    wait_for(lambda: vms.head.run(begun, check=False).stdout, "a pack")
    node.cut_power()
    assert sequences(job, vms.head) == [good]
    job.wait_for(f"from checkpoint {good},", "err")
    job.finishes()
    assert job.read("log") == "line\n" * 4


def test_the_file_server_is_away_for_a_minute(vms, new_job):
    job = new_job("holder.py", "ballast", "locks", "deleted").submit("--max-bandwidth=1MB/s")
    node = job.reach(0)
    in_background(job, node, "checkpoint")
    begun = f"ls /srv/shared/checkpoints/*/{job.name}/packs/*"
    wait_for(lambda: vms.head.run(begun, check=False).stdout, "a pack")
    vms.head.run("systemctl stop nfs-server")
    time.sleep(60)  # The outage itself.
    vms.head.run("systemctl start nfs-server")
    assert job.wait_for("\n", "checkpoint-status").read("checkpoint-status") == "0\n"
    assert (job.reach(1), job.slurm("RestartCnt")) == (node, "0")
    job.requeue_away_from(node)
    job.wait_for("continuing", "err").finishes()


def test_a_reboot(vms, new_job):
    job = new_job("holder.py", "pool", "tmp", "log").submit()
    node = job.reach(0)
    job.checkpoint(node)
    job.reach(1)
    (other,) = (each for each in vms.nodes if each is not node)
    # Slurm 22.05 makes no /tmp for a job that it sends back to the node that rebooted under it.
    vms.head.run(f"scontrol update NodeName={node.name} State=DRAIN Reason=test")
    before = node.boot_id()
    node.run("systemd-run --on-active=1 systemctl reboot")
    job.wait_for("continuing", "err").finishes()
    assert (job.read("paused-3"), job.read("log")) == (f"{other.name}\n", "line\n" * 4)
    node.wait_until_up(unlike=before)
    node.run("systemctl is-active reprise-agent")


def test_a_full_quota_costs_neither_the_job_nor_its_last_checkpoint(vms, new_job):
    job = new_job("holder.py", "ballast", "deleted")
    node = job.start(vms.nodes[0]).reach(0)
    good = job.checkpoint(node)["sequence"]
    job.reach(1)
    with quota(vms, 1000):
        ended = job.reprise(node, "checkpoint", "--stop", check=False)
        assert (ended.returncode, "quota" in ended.stderr) == (125, True), ended.stderr
        assert sequences(job, node) == [good]
    job.reach(2)
    job.checkpoint(node, "--stop")
    assert job.ends() == "85"
    job.start(vms.nodes[1]).finishes()


def test_a_write_that_the_quota_refused_is_never_taken_for_written(vms, new_job):
    job = new_job("writer.py")
    node = job.start(vms.nodes[0]).reach(0)
    good = job.checkpoint(node)["sequence"]
    with quota(vms, 500):
        job.write("go-0")
        job.wait_for("\n", "paused-1")
        job.shell(node, "stat result")  # Which makes NFS write it back.
    ended = job.reprise(node, "checkpoint", "--stop", check=False)
    assert "result lacks some of what the job wrote" in ended.stderr
    job.write("go")
    assert (job.ends(), sequences(job, node)) == ("125", [good])
    job.start(vms.nodes[1]).finishes()
    vms.head.run(f"cd /srv/home/alice/{job.name}; cmp result plain/result")
