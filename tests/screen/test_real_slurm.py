"""Real timeouts, a real preemption and a real Reprise job, as Slurm's own sacct shows them."""

import pytest

from reprise_advisor.exports.fields import COMMAND, EXPORTED
from reprise_proto.units import parse_duration
from testbed import Cluster, wait_until
from tests.desk import REPRISE, Desk
from tests.slurm.batch import PATIENCE, STAGES, TOOLS, new_desk, reprise_submit, submit

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CONF = """AccountingStorageTRES=gres/gpu
PartitionName=spot Nodes=n1 PriorityTier=1 PreemptMode=CANCEL
PartitionName=closed Nodes=n2 State=DOWN
"""
TRY_AGAIN = "test -e enough || sleep 600"


def make_history(cluster, desk):
    """Returns the jobs that timed out, with their nodes and GPUs, and the one under Reprise."""
    victim = submit(cluster, "echo up; sleep 600", "--partition=spot").wait_for("up")
    submit(cluster, "true", "--partition=high", "--nodelist=n1", "--cpus-per-task=32").ends()
    victim.ends("PREEMPTED")
    submit(cluster, "true", "--partition=closed").cancel()

    timeouts = [
        (
            submit(cluster, TRY_AGAIN, "--time=1", "--job-name=run_017", "--gres=gpu:2", desk=desk),
            1,
            2,
        ),
        (submit(cluster, "srun sleep 600", "--time=1", "--job-name=a|b\nc", "--nodes=2"), 2, 0),
    ]
    saved = reprise_submit(cluster, STAGES, "--job-name=run_019", "--time=10", "--grace=60s")
    saved.wait_for("stage 0").run_out_of_time(60)
    saved.continued().finishes(restarts=1)
    for job, *_ in timeouts:
        job.ends("TIMEOUT")
    desk.write("enough")
    submit(cluster, TRY_AGAIN, "--job-name=run_018", desk=desk).ends()
    return timeouts, saved


@pytest.mark.parametrize("release", [None, TOOLS / "slurm"], ids=["system", "current"])
def test_what_sacct_shows(laptop, release):
    with Cluster(REPRISE, release=release, slurm_conf=CONF, accounting=True) as cluster:
        root = Desk.new(cluster.login, "root")
        timeouts, saved = make_history(cluster, new_desk(cluster))
        wait_until(
            lambda: root.run(["sacct", "-anXD", "--format=State"]).stdout.count("COMPLETED") == 3,
            PATIENCE,
            "accounting to catch up",
        )
        # The controller's own account, which does not pass through the database.
        hours = [(parse_duration(job["RunTime"]) / 3600, *held) for job, *held in timeouts]
        everything = ("sacct", "--allusers", "--duplicates")
        wide = EXPORTED.replace("AllocTRES", "AllocTRES%80")
        exports = {
            "the documented command": (root.shell(COMMAND).stdout,),
            "every field": (root.run([*everything, "-p", "--format=ALL"]).stdout,),
            "fixed width": (root.run([*everything, f"--format={wide}"]).stdout,),
            "no header": (
                root.run([*everything, "-n", f"--format={wide}"]).stdout,
                "--format",
                wide,
            ),
            **({"JSON": (root.run([*everything, "--json"]).stdout,)} if release else {}),
        }
        found = {"asking": root.json("screen", "--last=3d", "--save=saved.txt")}
        exports["saved"] = (root.read("saved.txt"),)
        listing = root.reprise("ls", "--all-users", "--json").stdout

    found |= {form: laptop.screen(*export) for form, export in exports.items()}
    for form, each in found.items():
        counts = [each[key] for key in ("allocations", "timeouts", "preemptions", "requeues")]
        assert counts == [7, 2, 1, 1], (form, each["notes"])
        assert (each["rows"]["never_started"], each["rows"]["unreadable"]) == (1, 0), form
        for index, key in enumerate(("timeout_node_hours", "timeout_gpu_hours"), 1):
            true = sum(job[0] * job[index] for job in hours)
            assert each[key] == pytest.approx(true, abs=1e-5), form
        assert "a|b\nc" in [row["example"] for row in each["candidates"]], form
        assert each["resubmissions"]["longest"][0]["jobs"][0] == timeouts[0][0].id, form

    path, plan = laptop.file(*exports["saved"]), laptop.folder / "plan.toml"
    laptop.run("screen", path, "--plan", plan)
    result = laptop.compare(path, path, "--plan", plan, "--checkpoints", laptop.file(listing))
    (checkpoints,) = [each["checkpoints"] for each in result["candidates"] if each["checkpoints"]]
    assert saved.id in listing
    assert checkpoints["jobs"] == 1
    assert 0 < checkpoints["mean_seconds"] < PATIENCE
    assert checkpoints["every_seconds"] > 0
