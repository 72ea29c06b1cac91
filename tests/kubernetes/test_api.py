"""The API as the chart opens it."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from reprise_core.apiserver import names
from reprise_proto.errors import RepriseError
from reprise_proto.scheduler import Scheduler
from reprise_proto.v1.record_pb2 import JobRecord
from testbed import wait_until
from testbed.kubernetes.cluster import SYSTEM
from tests.api.centre import PORT, refusal
from tests.api.test_example import EXAMPLES
from tests.desk import PRODUCT, REPRISE
from tests.kubernetes.conftest import VALUES
from tests.kubernetes.space import BUSYBOX, ON_CLUSTER, holds, job
from tests.kubernetes.trainee import exit_code, finish, now, reach, release, script, stored
from tests.storage.relay import Relay

pytestmark = [*ON_CLUSTER, pytest.mark.slow]


class Agents:
    def __init__(self, cluster):
        self.cluster, self.pki = cluster, Path(tempfile.mkdtemp(dir=cluster.state))
        self.relays = {}
        secret = f"api-{self.pki.name.replace('_', '0')}"
        folder = self.certify("reprise-agent", "--role=node")
        cluster.kubectl(
            "create", "secret", "generic", secret, f"-n{SYSTEM}", f"--from-file={folder}"
        )
        self.values = VALUES | {"agent": VALUES["agent"] | {"api": {"secret": secret}}}
        self.operator = self.certify("sched", "--role=operator")

    def certify(self, name, *flags):
        words = ("certify", name, self.pki / name, f"--authority={self.pki}/authority", *flags)
        self.cluster.run(REPRISE, "agent", *words)
        return self.pki / name

    def address(self, node):
        return self.cluster.agent_on(node)["status"]["podIP"]

    def client(self, node, certificates=None):
        if node not in self.relays:
            self.relays[node] = Relay(self.cluster.nodes[node].host, PORT, self.address(node))
        address = f"127.0.0.1:{self.relays[node].port}"
        return Scheduler.remote(address, certificates or self.operator, "reprise-agent")

    def running(self, pod):
        """Its node's client, and its job."""
        client = self.client(pod["spec"]["nodeName"])
        (live,) = (j for j in client.jobs().jobs if j.pod_uid == pod["metadata"]["uid"])
        return client, live


@pytest.fixture(scope="module")
def agents(installed):
    installed.heal()
    made = Agents(installed)
    installed.install(made.values)
    yield made
    for relay in made.relays.values():
        relay.close()


@pytest.fixture
def cluster(agents):
    return agents.cluster


def other_than(pod):
    return {"node1": "node2", "node2": "node1"}[pod["spec"]["nodeName"]]


def test_a_job_is_preempted_moved_parked_and_resumed_without_a_failure_counted(agents, space):
    space.create(job("a", script("pause 0", image=BUSYBOX)))
    pods = [reach(space, "at 0")]
    client, live = agents.running(pods[-1])
    assert client.checkpoint(live, stop=True, requeue=True).stopped
    assert exit_code(space, pods[0]) == 85
    assert "finalizers" not in now(space, pods[0])["metadata"]
    pods.append(reach(space, "continuing", but=pods))

    for _ in range(2):
        (client, live), target = agents.running(pods[-1]), other_than(pods[-1])
        with refusal("INVALID_ARGUMENT", "no node"):
            client.move(live, "node3")
        assert client.move(live, target).stopped
        pods.append(reach(space, "continuing", but=pods))
        assert pods[-1]["spec"]["nodeName"] == target
    assert names.DESTINATION not in json.dumps(space.get("jobs", "a")["metadata"]["annotations"])

    (client, live), target = agents.running(pods[-1]), pods[-1]["spec"]["nodeName"]
    with refusal("FAILED_PRECONDITION", "not parked"):
        client.resume(live)
    assert client.park(live).stopped
    assert space.get("jobs", "a")["spec"]["suspend"]
    other = agents.client(other_than(pods[-1]))
    wait_until(lambda: other.stored(namespace=space.name)[0].state == JobRecord.STOPPED, 60)
    fit = other.fit(live.job.owner, live.job.name, image="sha256:0")
    assert ([misfit.rule for misfit in fit.misfits], fit.fits) == (["image"], False)
    assert other.fit(live.job.owner, live.job.name, image=fit.image).fits
    other.resume(live, target)
    release(space, last := reach(space, "continuing", but=pods), 0)
    assert last["spec"]["nodeName"] == target
    finish(space, pods[0], last)
    assert holds(space.ended("a"), "Complete")


def test_the_example_empties_a_node_of_a_job_and_a_stateful_set(agents, space):
    agents.cluster.cordon("node2")
    space.create(job("a", script("pause 0", image=BUSYBOX)))
    labels = {"app": "b", names.ENABLED: "true"}
    spec = script("pause 0; echo still $birth; pause 1", image=BUSYBOX) | {
        "restartPolicy": "Always"
    }
    template = {"metadata": {"labels": labels}, "spec": spec}
    manifest = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "b"}}
    space.create(manifest | {"spec": {"selector": {"matchLabels": labels}, "template": template}})
    firsts = [reach(space, "at 0", selector) for selector in ("job-name=a", "app=b")]
    agents.cluster.cordon("node2", False)

    flags = [f"--agent={node}={agents.address(node)}:{PORT}" for node in agents.cluster.nodes]
    limited = agents.certify("emptier", "--role=operator", f"--namespace={space.name}")
    flags += ["--agent-name=reprise-agent", f"--certificates={limited}"]
    command = [PRODUCT / "bin/python", shutil.copy(EXAMPLES / "empty.py", agents.pki), *flags]
    said = agents.cluster.nodes["node1"].host.run([*command, "node1"], timeout=300).stdout
    assert said.count("goes to node2") == 2
    seconds = [reach(space, "continuing", each, but=firsts) for each in ("job-name=a", "app=b")]
    for second in seconds:
        assert second["spec"]["nodeName"] == "node2"
        release(space, second, 0)
    finish(space, firsts[0], seconds[0])
    assert firsts[1]["log"].split()[1] in reach(space, "at 1", "app=b")["log"]


def test_a_limited_certificate_knows_only_its_namespace(agents, new_space):
    own, foreign = new_space(), new_space()
    for space in (own, foreign):
        space.create(job("a", script("pause 0", image=BUSYBOX) | {"nodeName": "node1"}))
    (admin, mine), (_, theirs) = (agents.running(reach(s, "at 0")) for s in (own, foreign))
    limited = agents.client(
        "node1", agents.certify("t", "--role=operator", f"--namespace={own.name}")
    )
    cursor = limited.jobs().cursor
    admin.checkpoint(theirs), limited.checkpoint(mine)

    assert next(limited.events(cursor)).name == mine.job.name
    seen = [[j.job.name for j in limited.jobs().jobs], [v.name for v in limited.victims()]]
    assert [*seen, [j.job.name for j in limited.stored()]] == [[mine.job.name]] * 3
    for call in (limited.checkpoint, limited.park, limited.resume, limited.pin, limited.delete):
        with refusal("NOT_FOUND"):
            call(theirs)
    with refusal("NOT_FOUND"):
        limited.fit(theirs.job.owner, theirs.job.name)
    for call in (limited.drain, limited.undrain):
        with refusal("PERMISSION_DENIED", "limited to"):
            call()
    limited.park(mine)
    assert limited.delete(mine).stored_bytes
    assert (stored(own), stored(foreign)) == (set(), {"a"})


def test_the_agents_account_can_place_jobs_and_no_more(agents, space):
    space.create(job("a", script("pause 0", image=BUSYBOX) | {"nodeName": "node2"}))
    space.create(job("plain", script("pause 0", image=BUSYBOX), labelled=False, suspend=True))
    own = agents.cluster.agent_on("node1")["metadata"]["name"]
    bound = ("--bound-object-kind=Pod", f"--bound-object-name={own}")
    agent = agents.cluster.api_as("reprise-agent", *bound)
    with pytest.raises(RepriseError, match="its own node"):
        agent.delete(space.path("pods", space.running()["metadata"]["name"]))
    for name, change in (
        ("plain", {"spec": {"suspend": False}}),
        ("a", {"spec": {"activeDeadlineSeconds": 1}}),
        ("a", {"metadata": {"annotations": {"example.com/note": "other"}}}),
    ):
        with pytest.raises(RepriseError, match="may only"):
            agent.patch(space.path("jobs", name), change)
