"""The ways in which a slice ends, and those in which a job ends for good."""

import re

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.slurm.batch import STAGES, Stories, new_desk, own_partition, reprise_submit, submit

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-endings")]
story = Stories()


@pytest.fixture(scope="module")
def cluster(release):
    ceilings = 'total-time-ceiling = "2d"\nmax-requeues-ceiling = 5'
    with Cluster(REPRISE, release=release, agent_config=ceilings) as cluster:
        yield cluster


@story
def a_limit_that_is_raised_is_followed(cluster):
    job = reprise_submit(cluster, STAGES, "--time=2", "--grace=1m")
    job.wait_for("stage 0").update("TimeLimit=10")
    job.has_run(80)
    job.finishes(restarts=0)


@story
def a_sites_warning_does_not_kill_the_script(cluster):
    script = f"trap 'echo left >>traps' EXIT\ntrap -p >/dev/null\n{STAGES}"
    job = reprise_submit(cluster, script, "--time=3", "--signal=B:USR1@180")
    job.wait_for("stage 0").has_run(45)  # Slurm looks every 30 s.
    job.run_out_of_time()
    job.continued().cancel("--batch", "--signal=USR1")
    job.finishes(restarts=1)
    assert job.read("traps") == "left\n"


@story
def a_script_that_traps_the_warning_gets_it(cluster):
    script = "trap 'exit 9' USR1; echo set; while :; do sleep 0.5; done"
    job = reprise_submit(cluster, script, "--time=3", "--signal=B:USR1@120")
    job.wait_for("set").cancel("--batch", "--signal=USR1")
    assert job.ends("FAILED", 0)["ExitCode"] == "9:0"


@story
def over_time_limit_is_not_relied_on(cluster):
    desk = new_desk(cluster)
    partition = own_partition(cluster, desk, "n1", "OverTimeLimit=60")
    job = reprise_submit(cluster, STAGES, "--time=10", partition, desk=desk)
    job.wait_for("stage 0").run_out_of_time(0)
    job.continued().finishes(restarts=1)


@story
def a_limit_that_passes_unseen_is_survived(cluster):
    desk = new_desk(cluster)
    rarely_polled = own_partition(cluster, desk, "n1", "GraceTime=0")
    job = reprise_submit(cluster, STAGES, "--time=10", rarely_polled, desk=desk)
    job.wait_for("stage 0").run_out_of_time(0)
    job.continued().finishes(restarts=1)


@story
def an_administrators_requeue_loses_nothing(cluster):
    job = reprise_submit(cluster, STAGES).wait_for("stage 0")
    job.control("requeue", job.id)
    job.continued().finishes(restarts=1)


@story
def scancel_stops_a_whole_script(cluster):
    job = reprise_submit(cluster, f"{STAGES}\ntouch went-on").wait_for("stage 0")
    job.cancel()
    job.ends("CANCELLED", 0)
    assert not (job.desk.folder / "went-on").exists()
    assert not job.listed()[0]["checkpoints"]


def _stopped_for_good(job, why):
    fields = job.ends("FAILED")
    assert fields["ExitCode"] == "85:0"
    assert why in job.read("err")
    assert job.listed()[0]["checkpoints"]
    return int(fields["Restarts"])


@story
def the_total_time_counts_every_slice(cluster):
    job = reprise_submit(cluster, STAGES, "--time=10", "--total-time=100s")
    job.wait_for("stage 0").has_run(25)
    job.run_out_of_time(0)
    job.restarted()
    assert _stopped_for_good(job, "has used its --total-time of 1m40s") == 1
    assert job["RunTime"] < "00:01:40"
    assert job.read("err").count("its next run continues it") == 1
    assert job.listed()[0]["checkpoints"][0]["reason"] == "total-time"


@story
def requeues_are_capped_and_a_name_continues_the_job(cluster):
    desk = new_desk(cluster)
    job = reprise_submit(cluster, STAGES, "--time=10", "--max-requeues=1", desk=desk)
    job.wait_for("stage 0").run_out_of_time()
    job.continued().run_out_of_time()
    assert job.ends("FAILED", 1)["ExitCode"] == "85:0"
    assert "--max-requeues of 1" in job.read("err")
    assert f"--name {job.name}" in job.read("err")
    reprise_submit(cluster, STAGES, "--name", job.name, desk=desk).finishes(restarts=0)


@story
def the_site_lowers_what_is_above_its_ceilings(cluster):
    job = reprise_submit(cluster, "true", "--total-time=1w", "--max-requeues=6")
    job.ends()
    assert "lowers --total-time to 2d" in job.read("err")
    assert "lowers --max-requeues to 5" in job.read("err")


@story
def a_job_whose_restore_eats_its_slice_is_stopped(cluster):
    holder = "import os, time; memory = os.urandom(30_000_000); time.sleep(3600)"
    job = submit(
        cluster, f"reprise run --time-limit 6s --max-bandwidth 1MB/s python3 -c '{holder}'"
    )
    assert _stopped_for_good(job, "starting and saving it took") <= 2
    assert re.search(r'still (saving|restoring) "slurm', job.read("err"))


@story
def a_slice_ends_only_for_a_waiting_job_and_after_the_least_run(cluster):
    def holder(node, least):
        desk = new_desk(cluster)
        options = (own_partition(cluster, desk, node), "--gres=gpu:2")
        job = reprise_submit(cluster, STAGES, *options, "--slice=2s", *least, desk=desk)
        return job.wait_for("stage 0"), options

    (job, options), (young, young_options) = holder("n1", ["--min-run=3s"]), holder("n2", [])
    kept_waiting = submit(cluster, "true", *young_options)
    held = submit(cluster, "true", *options, "--hold")
    job.has_run(30)
    assert job["Restarts"] == "0"
    held.control("release", held.id)
    held.ends()
    job.continued().finishes(restarts=1)
    assert "another job is waiting" in job.read("err")
    assert kept_waiting["JobState"] == "PENDING"
    young.finishes(restarts=0)


test_story = story.test()
