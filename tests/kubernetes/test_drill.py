"""`reprise drill --cluster kubernetes`, with no more rights than its two roles give."""

import json
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from reprise_core.apiserver.client import path_of
from testbed import wait_until
from testbed.kubernetes import images
from tests.desk import REPRISE
from tests.kubernetes.conftest import VALUES
from tests.kubernetes.space import ON_CLUSTER

pytestmark = [*ON_CLUSTER, pytest.mark.slow]
PATIENCE = 600


class Driller:
    def __init__(self, space):
        self.space, cluster = space, space.cluster
        account = f"--serviceaccount={space.name}:default"
        space.kubectl("apply", "--filename", images.INTEGRATION / "drill-roles.yaml")
        for binding, role in (("rolebinding", "drill"), ("clusterrolebinding", "drill-nodes")):
            space.kubectl("create", binding, space.name, f"--clusterrole=reprise-{role}", account)
        config = json.loads((cluster.state / "kubernetes/kubeconfig").read_text())
        token = space.kubectl("create", "token", "default").stdout
        config["users"][0]["user"]["token"] = token.strip()
        (path := cluster.state / f"{space.name}.kubeconfig").write_text(json.dumps(config))
        self.env = {"KUBECONFIG": str(path)}
        self.report = cluster.state / f"{space.name}.xml"
        self.argv = [REPRISE, "drill", "--cluster=kubernetes", f"--namespace={space.name}"]
        self.argv += [f"--junit={self.report}"]

    def run(self, *flags, status):
        host = self.space.cluster.control
        result = host.run([*self.argv, *flags], env=self.env, check=False, timeout=PATIENCE)
        assert result.returncode == status, result.stdout + result.stderr
        assert "clean" not in result.stderr.replace("cleaning up", "")
        self.assert_left_nothing()
        return result

    def cells(self, *flags, status=0):
        cells = json.loads(self.run("--json", *flags, status=status).stdout)["cells"]
        return {(cell["origin"], cell["target"]): cell for cell in cells}

    def stored(self, pattern=""):
        return list(self.space.cluster.store.glob(f"*/{self.space.name}.*{pattern}"))

    def assert_left_nothing(self):
        assert self.space.list("jobs") + self.space.list("pods") + self.stored() == []


@pytest.fixture
def driller(space):
    return Driller(space)


def test_a_job_is_evicted_from_each_kind_of_node_to_each(cluster, driller):
    for node, generation in (("node1", "old"), ("node2", "new")):
        cluster.kubectl("label", "--overwrite", "node", node, f"example.com/cpu={generation}")
    cluster.kubectl("taint", "node", "node2", "example.com/spot=true:NoSchedule")
    try:
        cells = driller.cells("--node-kinds=example.com/*")
    finally:
        cluster.kubectl("taint", "node", "node2", "example.com/spot-")
    nodes = {"A": "node1", "B": "node2"}
    assert len(cells) == 4
    for (origin, target), cell in cells.items():
        assert cell["verdict"] == "passed"
        assert (cell["origin_node"], cell["target_node"]) == (nodes[origin], nodes[target])
        assert cell["restore"]["node"] == nodes[origin]
    reasons = [event["reason"] for event in driller.space.list("events")]
    assert reasons.count("Restored") >= 4
    suite = ElementTree.parse(driller.report).getroot()
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["4", "0", "0"]


def test_a_store_that_the_nodes_do_not_share_fails(cluster, driller):
    folder = f"/var/lib/{driller.space.name}"
    for node in cluster.nodes.values():
        node.host.run(["install", "-d", "-m", "1777", folder])
    cluster.install(VALUES | {"store": {"volume": {"hostPath": {"path": folder}}}})
    (cell,) = driller.cells(status=1).values()
    assert cell["verdict"] == "failed"
    assert cell["origin_node"] != cell["target_node"]
    assert "The nodes may not share the store" in cell["why"]
    assert ElementTree.parse(driller.report).getroot().get("failures") == "1"


def test_without_admission_it_takes_an_image_and_it_passes_over_a_cordoned_node(cluster, driller):
    cluster.install(VALUES | {"admission": {"enabled": False}})
    assert "name its image with --image" in driller.run(status=125).stderr
    image = cluster.agent_on("node1")["spec"]["containers"][0]["image"]
    cluster.cordon("node2")
    cells = driller.cells(f"--image={image}", "--nodes=node1,node2", status=1)
    assert cells.pop(("node1", "node1"))["verdict"] == "passed"
    assert [cell["verdict"] for cell in cells.values()] == ["inconclusive"] * 3
    assert all("node2 is cordoned" in cell["why"] for cell in cells.values())


def test_a_node_that_offers_a_gpu_and_no_driver_fails(cluster, driller):
    assert "no nodes with a GPU" in driller.run("--with-gpu", status=1).stdout
    path = path_of("v1", "nodes", name="node1", part="status")

    def offer(count):
        amounts = {"nvidia.com/gpu": count}
        cluster.api.patch(path, {"status": {"capacity": amounts, "allocatable": amounts}})

    offer("1")
    try:
        (cell,) = driller.cells("--with-gpu", status=1).values()
    finally:
        offer(None)
    assert (cell["verdict"], cell["origin_node"]) == ("failed", "node1")
    assert "cannot load NVIDIA's driver" in cell["why"]


def test_a_quota_that_leaves_no_room_is_named(driller):
    driller.space.kubectl("create", "quota", "none", "--hard=requests.memory=100Mi")
    wait_until(lambda: driller.space.get("resourcequotas", "none")["status"].get("used"), 120)
    assert "exceeded quota" in driller.run(status=125).stderr


def test_it_cleans_up_when_it_is_interrupted(cluster, driller):
    drill = cluster.control.popen(driller.argv, env=driller.env, stderr=subprocess.PIPE)
    try:
        wait_until(lambda: driller.stored("/checkpoints/*"), PATIENCE, "the eviction")
        drill.send_signal(signal.SIGTERM)
        assert "interrupted by SIGTERM" in drill.communicate(timeout=PATIENCE)[1]
    finally:
        drill.kill()
    assert drill.returncode == 128 + signal.SIGTERM
    driller.assert_left_nothing()
