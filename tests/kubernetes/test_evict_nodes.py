"""What can happen to a node, and to its agent."""

import pytest

from reprise_core.apiserver import names
from reprise_core.apiserver.client import path_of
from testbed import wait_until
from testbed.kubernetes import tools
from testbed.kubernetes.cluster import SYSTEM
from tests.kubernetes.conftest import VALUES
from tests.kubernetes.space import BUSYBOX, ON_CLUSTER, job
from tests.kubernetes.trainee import (
    annotation,
    assert_unharmed,
    exit_code,
    finish,
    name_of,
    now,
    reach,
    release,
    script,
    stages,
)

pytestmark = ON_CLUSTER


def node_of(pod):
    return pod["spec"]["nodeName"]


@pytest.mark.slow
@pytest.mark.parametrize("store", ["bucket", "volume"])
def test_a_job_that_is_drained_three_times_ends_as_if_it_never_was(cluster, space, store, request):
    if store == "bucket":
        cluster.install(VALUES | request.getfixturevalue("bucket").values)
    space.create(job("train", stages(3)))
    pods = [reach(space, "stage 0")]
    for stage in range(3):
        reach(space, f"stage {stage}", but=pods[:-1])
        cluster.drain(node_of(pods[-1]), grace=15)
        pods.append(reach(space, "continuing", but=pods))
        assert node_of(pods[-1]) != node_of(pods[-2])
        assert f"from checkpoint {stage + 1}," in pods[-1]["log"]
        cluster.cordon(node_of(pods[-2]), False)
        release(space, pods[-1], stage)
    assert_unharmed(space, "train", pods[0], pods[-1], 3)
    assert bool(list(cluster.store.glob(f"*/{space.name}.*"))) == (store == "volume")


def test_a_shutdown_that_signals_job_and_agent_together_loses_nothing(cluster, space):
    spec = stages(2) | {"terminationGracePeriodSeconds": 600}
    space.create(job("train", spec, annotations={"every": "never"}))
    release(space, reach(space, "stage 0"), 0)
    first = reach(space, "stage 1")
    cluster.shut_down(node_of(first), together=True)
    cluster.forget(node_of(first))
    second = reach(space, "continuing", but=[first])
    assert "waiting" not in second["log"]  # The agent had the time to let go of it.
    release(space, second, 1)
    assert_unharmed(space, "train", first, second, 2)
    assert not any(line.startswith("stage") for line in space.logs(second).splitlines())


def test_a_node_that_is_lost_without_notice_costs_the_work_since_a_periodic_checkpoint(
    cluster, space
):
    space.create(job("train", stages(1), annotations={"every": "3s"}))
    first = reach(space, "stage 0")
    assert annotation(space, first, names.CHECKPOINT)["reason"] == "periodic"
    cluster.nodes[node_of(first)].lose()
    cluster.forget(node_of(first))
    second = reach(space, "continuing", but=[first])
    assert f"was last running on {node_of(first)}" in second["log"]
    release(space, second, 0)
    assert_unharmed(space, "train", first, second, 1)


@pytest.mark.slow
def test_a_new_agent_takes_over_a_restored_job_and_a_checkpoint_in_hand_is_finished(cluster, space):
    slowly = {"every": "never", "max-bandwidth": "2MB/s"}
    space.create(job("train", stages(1), annotations=slowly))
    first = reach(space, "stage 0")

    def restart_agent(pod):
        agent = cluster.agent_on(node_of(pod))
        cluster.api.delete(path_of("v1", "pods", SYSTEM, name_of(agent)))
        wait_until(lambda: not cluster.api.find(path_of("v1", "pods", SYSTEM, name_of(agent))), 120)
        cluster.wait_for_reprise()

    asked = {"metadata": {"annotations": {names.CHECKPOINT_REQUEST: "now"}}}
    space.api.patch(space.path("pods", name_of(first)), asked)
    wait_until(lambda: list(cluster.store.glob(f"*/{space.name}.*/packs/*")), 120, "an upload")
    restart_agent(first)
    assert annotation(space, first, names.CHECKPOINT)["sequence"] >= 1
    assert not [event for event in space.events("train") if event["reason"] == "CheckpointFailed"]

    for suspend in (True, False):
        space.api.patch(space.path("jobs", "train"), {"spec": {"suspend": suspend}})
        wait_until(lambda: not suspend or not space.list("pods"), 120)  # noqa: B023
    second = reach(space, "continuing", but=[first])
    restart_agent(second)
    assert now(space, second)["status"]["containerStatuses"][0]["restartCount"] == 0
    release(space, second, 0)
    assert_unharmed(space, "train", first, second, 1)


@pytest.mark.slow
def test_a_pod_on_a_node_that_does_not_fit_is_sent_to_one_that_does(cluster, new_space):
    space = new_space("privileged")
    folder = f"/var/lib/{space.name}"
    cluster.nodes["node1"].host.run(["install", "-D", tools.BUSYBOX, f"{folder}/sh"])
    mounts = [{"name": "tools", "mountPath": "/tools"}]
    text = "/tools/sh -c 'echo at 0; until [ -e go-0 ]; do sleep 0.2; done'"
    spec = script(text, image=BUSYBOX, volumeMounts=mounts)
    spec["volumes"].append(
        {"name": "tools", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    )
    cluster.cordon("node2")
    space.create(job("train", spec))
    first = reach(space, "at 0")
    cluster.cordon("node2", False)
    cluster.drain("node1")
    second = reach(space, "does not fit this node", but=[first])
    assert (node_of(second), exit_code(space, second)) == ("node2", 85)
    wait_until(lambda: "NotIn" in str(space.list("pods")[-1]["spec"].get("affinity")), 120)
    cluster.cordon("node1", False)
    third = reach(space, "continuing", but=[first, second])
    release(space, third, 0)
    finish(space, first, third)
    assert not space.ended("train")["status"].get("failed")
