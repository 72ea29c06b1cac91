"""The one place that asks whether a job is in a pod."""

from reprise_agent.job import Job
from reprise_agent.sandbox.host import Host
from reprise_agent.sandbox.pod import Pod
from reprise_agent.sandbox.protocol import Sandbox
from reprise_proto.v1.worker_pb2 import WorkerRequest


def sandbox_of(job: Job, node: WorkerRequest) -> Sandbox:
    """Of `node` only the site's settings are read."""
    return Pod(job, node) if job.run.HasField("container") else Host(job, node)
