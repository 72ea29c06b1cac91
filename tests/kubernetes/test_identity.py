"""Which pods count as the same replica, and what evicting one would cost."""

import math

import pytest

from reprise_agent.kubernetes.identity import Workload, identify
from reprise_core.apiserver import names
from reprise_core.apiserver.loss import loss_text, seconds_lost
from reprise_core.apiserver.pod import Pod
from reprise_proto.errors import RepriseError

pytestmark = pytest.mark.kubernetes

JOB, JOBSET = ("batch/v1", "Job"), ("jobset.x-k8s.io/v1alpha2", "JobSet")
TRAINJOB = ("trainer.kubeflow.org/v1alpha1", "TrainJob")
INDEX = "batch.kubernetes.io/job-completion-index"


def owned(kind, uid, /, **meta):
    owner = {"apiVersion": kind[0], "kind": kind[1], "name": "train", "uid": uid}
    return {"metadata": {"ownerReferences": [owner | {"controller": True}], **meta}}


def identity(pod, namespace="team", **above):
    """`above` are the owners, by their kind."""
    pod = {"metadata": {"namespace": namespace, "name": "pod", "uid": "p"} | pod["metadata"]}
    pod["spec"] = {"containers": [{"name": "main"}]}
    return identify(Pod(**pod), "main", lambda o: Workload(**above.get(o.kind, {"metadata": {}})))


def test_a_jobs_pods_share_its_identity_and_another_job_or_namespace_does_not():
    first = identity(owned(JOB, "1", name="train-a", uid="a"))
    assert first == identity(owned(JOB, "1", name="train-b", uid="b"))
    assert first.name.startswith("team.train-")
    assert first.name != identity(owned(JOB, "2")).name
    assert first.name != identity(owned(JOB, "1"), "other").name


@pytest.mark.parametrize("counts", [{"completions": 2}, {"parallelism": 2}])
def test_a_job_with_several_pods_must_be_indexed(counts):
    job = {"metadata": {}, "spec": counts}
    with pytest.raises(RepriseError, match="Indexed"):
        identity(owned(JOB, "1"), Job=job)
    found = {identity(owned(JOB, "1", annotations={INDEX: i}), Job=job).name for i in "01"}
    assert len(found) == 2


@pytest.mark.parametrize(
    "kind",
    [
        ("apps/v1", "StatefulSet"),
        ("kubeflow.org/v1", "PyTorchJob"),
        ("batch.volcano.sh/v1alpha1", "Job"),
    ],
)
def test_owners_that_name_their_pods(kind):
    first = identity(owned(kind, "1", name="train-worker-0", uid="a"))
    assert first == identity(owned(kind, "1", name="train-worker-0", uid="b"))
    assert first.name != identity(owned(kind, "1", name="train-worker-1")).name
    assert first.name != identity(owned(kind, "2", name="train-worker-0")).name


def test_a_replica_outlasts_the_jobs_of_a_jobset_and_the_jobset_of_a_trainjob():
    def replica(job, jobset, trainjob=None, index="0"):
        labels = {
            "jobset.sigs.k8s.io/replicatedjob-name": "node",
            "jobset.sigs.k8s.io/job-index": index,
        }
        above = {"Job": owned(JOBSET, jobset, labels=labels)}
        above |= {"JobSet": owned(TRAINJOB, trainjob)} if trainjob else {}
        return identity(owned(JOB, job, annotations={INDEX: "0"}), **above).name

    assert replica("1", "s") == replica("2", "s") != replica("1", "s", index="1")
    assert replica("1", "s") != replica("1", "t")
    assert replica("1", "s", "x") == replica("2", "t", "x") != replica("1", "s", "y")


def test_a_chosen_name_lasts_within_its_namespace_whatever_it_holds():
    named = {"metadata": {"annotations": {names.NAME: "../é\n" * 100}}}
    long = "n" * 62
    first, other = identity(named, long + "a"), identity(named, long + "b")
    assert first.lasting
    assert first.name != other.name
    assert len(first.name) <= 80
    assert identity(named).name.replace(".", "").replace("-", "").isalnum()
    assert not identity({"metadata": {}}).lasting


def test_unsaved_work_counts_only_if_an_eviction_would_lose_it():
    assert seconds_lost(loss_text(3.2, None), 1000) == 4
    assert seconds_lost(loss_text(3.2, 900), 1000) == 104
    for text in (None, "", "[]", '{"seconds": NaN, "unsaved_since": null}', '{"seconds": "x"}'):
        assert seconds_lost(text, 1000) == math.inf
