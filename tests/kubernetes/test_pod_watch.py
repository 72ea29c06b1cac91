"""The agent's copies of the pods on its node."""

import json
from types import SimpleNamespace

import pytest

from reprise_agent.kubernetes.pod_watch import PodWatch

pytestmark = pytest.mark.kubernetes


def pod(uid, cpu):
    container = {"name": "main", "resources": {"limits": {"cpu": cpu}}}
    return {
        "metadata": {"uid": uid, "resourceVersion": "1"},
        "spec": {"containers": [container], "hostIPC": True},
        "status": {"containerStatuses": [{"name": "main", "containerID": "cri://1"}]},
    }


def watched(folder, *pods):
    node = SimpleNamespace(name="n", settings=SimpleNamespace(runtime_dir=folder))
    api = SimpleNamespace(follow=lambda *_, **__: [{p["metadata"]["uid"]: p for p in pods}])
    watch = PodWatch(SimpleNamespace(node=node, runs=[]), api, lambda: None)
    if pods:
        watch.follow()
    return [tracked.pod for tracked in watch.tracked_pods]


def test_a_pod_that_cannot_be_read_hides_no_other_and_the_next_agent_finds_the_rest(tmp_path):
    for found in (watched(tmp_path, pod("odd", "1e100"), pod("a", "500m")), watched(tmp_path)):
        [kept] = found
        assert (kept.metadata.uid, kept.spec.host_ipc) == ("a", True)
        assert kept.status.container_statuses[0].container_id == "cri://1"


def test_the_nulls_that_an_earlier_agent_wrote_are_read(tmp_path):
    written = pod("a", "1")
    written["spec"] |= {"securityContext": {"seccompProfile": None}}
    written["spec"] |= {"volumes": [{"name": "x", "emptyDir": None}, {"name": "y", "emptyDir": {}}]}
    (tmp_path / "pods").mkdir()
    (tmp_path / "pods/a.json").write_text(json.dumps(written))
    assert [volume.empty_dir for volume in watched(tmp_path)[0].spec.volumes] == [None, {}]
