"""The API as the chart opens it."""

import json

import pytest

from reprise_agent.service.authority import Authority
from testbed.kubernetes.cluster import SYSTEM
from tests.api.centre import PORT, TOOLS
from tests.kubernetes.conftest import VALUES
from tests.kubernetes.space import BUSYBOX, ON_CLUSTER, holds, job
from tests.kubernetes.trainee import finish, reach, release, script

pytestmark = [*ON_CLUSTER, pytest.mark.slow]


def test_a_scheduler_preempts_a_pod_and_its_job_continues(cluster, space):
    pki = cluster.state / space.name
    pki.mkdir()
    authority = Authority.create(pki / "authority")
    authority.issue("reprise-agent", "node", [], 3600, pki / "agent")
    authority.issue("sched", "operator", [], 3600, pki / "tls")
    secret = ("secret", "generic", space.name, f"--namespace={SYSTEM}", f"--from-file={pki}/agent")
    cluster.kubectl("create", *secret)
    cluster.install(VALUES | {"agent": VALUES["agent"] | {"api": {"secret": space.name}}})

    space.create(job("a", script("pause 0", image=BUSYBOX), backoffLimit=0))
    first = reach(space, "at 0")
    address = cluster.agent_on(first["spec"]["nodeName"])["status"]["podIP"]

    def call(method, request):
        files = [f"-cacert={pki}/tls/ca.crt", f"-cert={pki}/tls/tls.crt", f"-key={pki}/tls/tls.key"]
        words = ["-authority=reprise-agent", "-d", json.dumps(request), f"{address}:{PORT}"]
        node = cluster.nodes[first["spec"]["nodeName"]].host
        done = node.run([TOOLS / "grpcurl", *files, *words, f"reprise.v1.Scheduler/{method}"])
        return json.loads(done.stdout)

    (live,) = (j for j in call("ListJobs", {})["jobs"] if j["pod_uid"] == first["metadata"]["uid"])
    assert call("CheckpointJob", {"job": live["job"], "stop": True, "requeue": True})["stopped"]
    second = reach(space, "continuing", but=[first])
    release(space, second, 0)
    finish(space, first, second)
    assert holds(space.ended("a"), "Complete")
