"""The controller's decisions, on objects in a dict and with a clock that the test sets."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_cluster import marks
from reprise_cluster.controller import queues
from reprise_cluster.controller.api_writer import ApiWriter
from reprise_cluster.controller.cluster_state import ClusterState, Job
from reprise_cluster.controller.ranking import RANKS, rank_victims, ranks
from reprise_cluster.controller.reports import newer_condition
from reprise_cluster.controller.slices import Slicer
from reprise_core.apiserver import names
from reprise_core.apiserver.loss import loss_text
from reprise_core.apiserver.pod import Pod

pytestmark = pytest.mark.kubernetes

GPU = "nvidia.com/gpu"
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


class Ledger:
    """Takes the controller's writes."""

    def __init__(self, **defaults):
        options = {marks.PREFIX + key.replace("_", "-"): text for key, text in defaults.items()}
        self.objects = {
            "namespaces/team": {"metadata": {"annotations": options}},
            "nodes/n": {"metadata": {"labels": {"pool": "a"}}, "status": {"allocatable": {GPU: 2}}},
        }
        self.events = []
        self.writer = ApiWriter(self)

    def find(self, path):
        return self.objects.get("/".join(path.split("/")[-2:]))

    def patch(self, path, change):
        found = self.find(path)
        found["metadata"]["annotations"] |= change["metadata"]["annotations"]
        found["spec"] |= change.get("spec", {})

    def create(self, path, event):
        self.events.append((event["involvedObject"]["name"], event["reason"]))

    def add(self, plural, name, spec, annotations=(), **metadata):
        about = {"name": name, "uid": name, "namespace": "team", "annotations": dict(annotations)}
        self.objects[f"{plural}/{name}"] = {"metadata": about | metadata, "spec": spec}
        return self.objects[f"{plural}/{name}"]

    def runs(self, name, loss=1, priority=0, **options):
        self.add("jobs", name, {}, {marks.PREFIX + key: text for key, text in options.items()})
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name}
        reports = {names.RUNNING_SINCE: "0", names.LOSS: loss_text(loss, None)}
        spec = needing({GPU: 1}) | {"nodeName": "n", "priority": priority}
        return self.add("pods", name, spec, reports, ownerReferences=[owner | {"controller": True}])

    def waits(self, name, requests=None, **spec):
        pod = self.add("unplaced", name, needing(requests or {GPU: 1}) | spec)
        pod["status"] = {"conditions": [UNSCHEDULABLE]}

    def state(self, now):
        def every(shape, plural):
            return [shape(**x) for key, x in self.objects.items() if key.startswith(f"{plural}/")]

        return ClusterState(now, every(Job, "jobs"), every(Pod, "pods"), every(Pod, "unplaced"))

    def suspended_at(self, now, **answer):
        """Plays the agents for as many rounds as a turn takes."""
        for _ in range(4):
            Slicer(self.writer).advance(self.state(now))
            queues.return_to_scheduler(self.state(now), self.writer)
            for each in self.objects.values():
                notes = each["metadata"].get("annotations", {})
                if asked := notes.get(names.CHECKPOINT_REQUEST):
                    notes[names.CHECKPOINT_ANSWER] = json.dumps({"request": asked} | answer)
        return [job.metadata.name for job in self.state(now).jobs if job.spec.suspend]


def needing(requests):
    return {"containers": [{"name": "main", "resources": {"requests": requests}}]}


def test_a_slice_ends_only_after_both_times_and_for_waiting_work():
    ledger = Ledger(slice="1h", min_run="100s")
    ledger.runs("a", slice="10s")
    ledger.waits("b")
    assert ledger.suspended_at(99) == []
    rival = ledger.objects.pop("unplaced/b")
    assert ledger.suspended_at(500) == []
    ledger.objects["unplaced/b"] = rival
    assert ledger.suspended_at(501) == ["a"]


@pytest.mark.parametrize(
    "rival",
    [
        {"priority": -1},
        {"nodeSelector": {"pool": "b"}},
        {"requests": {GPU: 3}},
        {"requests": {"cpu": 1}},
    ],
)
def test_no_room_is_made_for_a_pod_that_could_not_have_it(rival):
    ledger = Ledger(slice="1s")
    ledger.runs("a")
    ledger.waits("b", **rival)
    assert ledger.suspended_at(10) == []


def test_one_rival_moves_only_the_job_with_least_to_lose():
    ledger = Ledger(slice="1s")
    for name, loss in (("a", 50), ("b", 5), ("c", 500)):
        ledger.runs(name, loss)
    ledger.runs("important", 900, priority=10)
    assert rank_victims(ledger.state(10)) == {"b": 0, "a": 1, "c": 2, "important": 0}
    ledger.waits("d")
    assert ledger.suspended_at(10) == ["b"]


def test_a_job_that_cannot_be_saved_keeps_its_room():
    ledger = Ledger(slice="60s")
    ledger.runs("a")
    ledger.waits("b")
    assert ledger.suspended_at(60, error="the store is full") == []
    assert ledger.events == [("a", "SliceExtended")]
    assert ledger.suspended_at(119) == []
    assert ledger.suspended_at(120) == ["a"]


def test_room_that_nobody_takes_is_taken_back_and_not_offered_again():
    ledger = Ledger(slice="1s")
    ledger.runs("a")
    ledger.waits("b")
    assert ledger.suspended_at(10) == ["a"]
    pod = ledger.objects.pop("pods/a")
    assert ledger.suspended_at(20) == ["a"]
    assert ledger.suspended_at(100) == []
    ledger.objects["pods/a"] = pod
    assert ledger.suspended_at(200) == []
    ledger.waits("c")
    assert ledger.suspended_at(300) == ["a"]


def test_a_bad_default_is_reported_once():
    ledger = Ledger(slice="soon")
    ledger.runs("a")
    ledger.waits("b")
    assert ledger.suspended_at(10) == []
    assert ledger.events == [("a", "NotSliced")]


@pytest.mark.parametrize("text", ["-inf", "nan", "1e999", "", '{"step": "asked", "at": 1e999}'])
def test_what_a_user_writes_over_our_annotations_stops_nobody_else(text):
    ledger = Ledger(slice="1s")
    edited = ledger.runs("a", turn=text)["metadata"]["annotations"]
    edited |= dict.fromkeys((names.RUNNING_SINCE, names.LOSS), text)
    ledger.runs("b")
    ledger.waits("c")
    ledger.waits("d")
    assert ledger.suspended_at(10) == ["b"]


def test_a_job_shows_its_newest_checkpoint():
    def pod(created, message):
        condition = {"type": names.CHECKPOINTED, "status": "True", "message": message}
        about = {"annotations": {names.CHECKPOINT: json.dumps({"created": created})}}
        return Pod(metadata=about, spec=needing({}), status={"conditions": [condition]})

    pods = [pod(1e9 + 0.5, "old"), pod(1e9 + 9.5, "new"), pod("never", "damaged")]
    condition = newer_condition(Job(metadata={}, spec={}), pods)
    assert condition["message"] == "new"
    told = Job(metadata={}, spec={}, status={"conditions": [condition]})
    assert newer_condition(told, pods) is newer_condition(told, pods[:1]) is None


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1e6) | st.just(math.inf), min_size=1, max_size=40))
def test_ranks_follow_losses(losses):
    ranked = list(ranks(dict(enumerate(sorted(losses)))).values())
    assert ranked == sorted(ranked)
    assert ranked[0] == 0
    assert len(set(ranked)) == min(len(set(losses)), RANKS)
    assert ranked[-1] < RANKS
