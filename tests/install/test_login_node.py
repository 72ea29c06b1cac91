"""A login node has Reprise and an agent, but no CRIU."""

import json

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.screen.centre import Run, export
from tests.slurm.batch import STAGES, new_desk, reprise_submit


@pytest.mark.slow
def test_it_submits_lists_shows_and_screens():
    with Cluster(REPRISE) as cluster:
        cluster.login.run(["mount", "-t", "tmpfs", "tmpfs", "/opt/reprise"])
        cluster.login.agent.restart()
        doctor = json.loads(cluster.login.run([REPRISE, "doctor", "--json"], check=False).stdout)
        assert {check["name"]: check["status"] for check in doctor["checks"]}["criu"] == "fail"

        desk = new_desk(cluster)
        job = reprise_submit(cluster, STAGES, "--time=10", desk=desk).wait_for("stage 0")
        desk.reprise("checkpoint", job.id)
        assert [len(each["checkpoints"]) for each in job.listed()] == [1]
        assert desk.json("show", job.id)["state"] == "running"
        desk.reprise("verify", job.id)
        desk.write("jobs.txt", export([Run("10", "TIMEOUT")]))
        assert desk.json("screen", "jobs.txt")["timeouts"] == 1
        job.finishes(restarts=0)
