"""Sites that are unlike the testbed's."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.slurm.batch import STAGES, new_desk, own_partition, reprise_submit

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_private_tmp_and_a_missing_agent():
    conf = "JobContainerType=job_container/tmpfs\nPrologFlags=Contain"
    files = {"job_container.conf": "AutoBasePath=true\nBasePath=/run/jobs\n"}
    with Cluster(
        REPRISE, slurm_conf=conf, files=files, agent_config='agent-wait = "10s"'
    ) as cluster:
        cluster.hosts["n2"].agent.stop()
        stranded = reprise_submit(cluster, STAGES, "--nodelist=n2")
        assert stranded.ends("FAILED", 0)["ExitCode"] == "125:0"
        assert "cannot reach the agent" in stranded.read("err")
        assert not stranded.read("starts")
        cluster.hosts["n2"].agent.start()

        desk = new_desk(cluster)
        script = f"echo kept >/tmp/note; {STAGES}; cp /tmp/note note"
        partition = own_partition(cluster, desk, "n1")
        job = reprise_submit(cluster, script, "--time=10", partition, desk=desk)
        job.wait_for("stage 0").send_next_to("n2")
        job.run_out_of_time()
        job.continued().finishes(restarts=1)
        assert job.read("note") == "kept\n"
