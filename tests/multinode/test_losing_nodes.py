"""A script on two nodes, of which the second does not fit, is wanted by another job, or dies."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.slurm.batch import STAGES, enrich, new_desk, own_partition, reprise_submit, submit

pytestmark = [pytest.mark.multinode, pytest.mark.slow, pytest.mark.timeout(900)]


def test_any_part_moves_the_whole_job_on():
    weights = {"n1": "Weight=1", "n2": "Weight=3", "n3": "Weight=2"}
    with Cluster(REPRISE, own_networks=True, nodes=weights) as cluster:
        enrich(cluster, "n2")
        desk = new_desk(cluster)
        options = (own_partition(cluster, desk, "n1,n2"), "--nodes=2", "--time=10")
        job = reprise_submit(cluster, f"srun -n1 -w n2 {STAGES}", *options, desk=desk)
        job.wait_for("stage 0").send_next_to("n[1-3]")
        job.run_out_of_time()
        job.restarted(2).finishes(restarts=2)
        assert (job["NodeList"], job["ExcNodeList"]) == ("n[1-2]", "n3")
        assert job.listed()[0]["slices"] == 2


def test_a_preemption_and_then_a_crash_of_the_second_node():
    with Cluster(REPRISE, own_networks=True, agent_config='heartbeat = "12s"') as cluster:
        desk = new_desk(cluster)
        options = (own_partition(cluster, desk, "n1,n2", "GraceTime=60"), "--nodes=2")
        job = reprise_submit(cluster, f"srun -n1 -w n2 {STAGES}", *options, desk=desk)
        job.wait_for("stage 0")
        submit(cluster, "true", "--partition=high", "--nodelist=n2", "--cpus-per-task=32").ends()
        job.continued().desk.write("go-0")
        job.wait_for("stage 1")
        desk.reprise("checkpoint", job.id)
        job.send_next_to("n[1-3]")
        cluster.hosts["n2"].crash()
        job.control("update", "NodeName=n2", "State=DOWN", "Reason=dead")
        job.restarted(2).finishes(restarts=2)
        assert job["NodeList"] == "n[1,3]"
