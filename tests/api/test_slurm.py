"""A scheduler's calls on jobs that Slurm runs. Slurm prefers n1."""

import pytest

from testbed import Cluster
from tests.desk import PRODUCT, REPRISE
from tests.slurm.batch import STAGES, reprise_submit

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

PREEMPT = """
from reprise_proto.scheduler import Scheduler
with Scheduler.local() as node:
    (job,) = node.jobs().jobs
    print(job.scheduler, job.scheduler_job_id, 0 < job.seconds_left <= 600)
    node.checkpoint(job, stop=True, requeue=True)
"""


@pytest.mark.timeout(900)
def test_a_preempted_job_is_requeued_and_leaves_a_drained_node():
    with Cluster(REPRISE, nodes={"n1": "Weight=1", "n2": "Weight=2"}) as cluster:
        n1 = cluster.hosts["n1"]
        job = reprise_submit(cluster, STAGES, "--time=10").wait_for("stage 0")
        assert n1.run([PRODUCT / "bin/python", "-c", PREEMPT]).stdout == f"slurm {job.id} True\n"
        job.continued(1)

        # Slurm is not told, so it may send the job back there once.
        cluster.hosts[drained := job["NodeList"]].run([REPRISE, "agent", "drain", "new kernel"])
        job.continued(2).finishes()
        assert job["NodeList"] != drained

        n1.run([REPRISE, "agent", "drain"])
        cluster.hosts["n2"].run([REPRISE, "agent", "undrain"])
        newcomer = reprise_submit(cluster, STAGES, "--time=10").restarted()
        newcomer.finishes(restarts=1)
        assert (newcomer["NodeList"], newcomer["ExcNodeList"]) == ("n2", "n1")
