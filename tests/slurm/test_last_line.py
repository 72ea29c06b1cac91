"""Batch scripts whose last line is `reprise run`, submitted with plain `sbatch`."""

from pathlib import Path

import pytest

from testbed import Cluster
from tests.desk import REPRISE, WORKLOADS, stages
from tests.slurm.batch import STAGES, Stories, new_desk, own_partition, submit

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-last-line")]
story = Stories()


@pytest.fixture(scope="module")
def cluster(release):
    with Cluster(REPRISE, release=release) as cluster:
        yield cluster


@story
def pytorch_outlives_its_limit_twice(cluster):
    desk, python = new_desk(cluster), WORKLOADS / "bin/python"
    desk.env["REPRISE_GRACE"] = "15s"
    script = f"#SBATCH --time=1\nhostname >>nodes\nreprise run -- {python} train.py 125"
    job = submit(cluster, script, own_partition(cluster, desk, "n1"), desk=desk)
    job.wait_for("step 0").send_next_to("n2")
    on_n2 = int(job["Restarts"]) + 1
    plain = new_desk(cluster)
    plain.write("go")
    expected = plain.run([python, "train.py", "125"]).stdout
    job.restarted(max(2, on_n2))
    job.update("TimeLimit=10")  # On a busy machine, a minute's slice may be all start-up.
    desk.write("go")
    job.ends()
    assert job.read("out") == expected
    assert job.read("starts") == "x"
    nodes = job.read("nodes").split()
    assert (nodes[0], nodes[-1]) == ("n1", "n2")


@story
def it_continues_in_the_new_allocations_cgroups(cluster):
    desk = new_desk(cluster)
    script = f"cat /proc/self/cgroup >cgroups\nreprise run -- {STAGES}"
    job = submit(cluster, script, "--time=10", own_partition(cluster, desk, "n1"), desk=desk)
    job.wait_for("stage 0").send_next_to("n2")
    job.run_out_of_time()
    job.continued()
    node = cluster.hosts["n2"]
    init = desk.at(node).json("show", job.name)["init_pid"]
    children = Path(f"/proc/{init}/task/{init}/children")
    (main,) = node.run(["cat", children]).stdout.split()
    assert f"/job_{job.id}/" in job.read("cgroups")
    assert node.run(["cat", f"/proc/{main}/cgroup"]).stdout == job.read("cgroups")
    job.finishes(restarts=1)


@story
def one_output_file_is_whole(cluster):
    script = f"reprise run -- {STAGES}\necho after"
    job = submit(cluster, script, "--time=10", "--error=out")
    for stage in range(2):
        job.wait_for(f"stage {stage}").run_out_of_time()
        job.restarted(stage + 1)
        job.desk.write(f"go-{stage}")
    job.desk.write("go")
    job.ends()
    lines = [line for line in job.read("out").splitlines(True) if not line.startswith("reprise: ")]
    assert "".join(lines) == job.desk.uninterrupted(stages(3)) + "after\n"
    assert job.read("starts") == "x"


def _cancel(job, restarts):
    job.cancel()
    job.ends("CANCELLED", restarts)
    assert "stages.py" not in job.cluster.login.run(["sh", "-c", _IN, "sh", job.desk.folder]).stdout
    job.until(lambda: job.listed()[0]["state"] == "interrupted", "its end to be recorded")
    assert job["JobState"] == "CANCELLED"


_IN = 'for p in /proc/[0-9]*; do [ "$p/cwd" -ef "$1" ] && cat "$p/cmdline"; done; true'


@story
def scancel_ends_it(cluster):
    for prefix in ("", "exec "):
        _cancel(submit(cluster, f"{prefix}reprise run -- {STAGES}").wait_for("stage 0"), 0)


@story
def scancel_ends_it_after_a_restore(cluster):
    job = submit(cluster, f"exec reprise run -- {STAGES}", "--time=10")
    job.wait_for("stage 0").run_out_of_time()
    job.restarted()
    _cancel(job.continued(), 1)


@story
def a_requeued_job_without_its_checkpoint_is_refused(cluster):
    script = f'reprise run --store "store-$SLURM_RESTART_COUNT" -- {STAGES}'
    job = submit(cluster, script, "--time=10")
    job.wait_for("stage 0").run_out_of_time()
    assert job.ends("FAILED", 1)["ExitCode"] == "125:0"
    assert "has no checkpoint" in job.read("err")
    assert job.read("starts") == "x"


@story
def a_finished_job_that_is_restarted_prints_its_output_and_exits(cluster):
    job = submit(cluster, "reprise run -- sh -c 'printf x >>starts; echo result'")
    job.ends(restarts=0)
    job.control("requeue", job.id)
    job.restarted().ends(restarts=1)
    assert "already finished" in job.read("err")
    assert (job.read("out"), job.read("starts")) == ("result\n", "x")


@story
def a_job_that_failed_without_a_checkpoint_gets_its_retry(cluster):
    job = submit(cluster, "reprise run -- sh -c 'printf x >>starts; exit 7'")
    job.ends("FAILED", 0)
    job.control("requeue", job.id)
    assert job.restarted().ends("FAILED", 1)["ExitCode"] == "7:0"
    assert job.read("starts") == "xx"


test_story = story.test()
