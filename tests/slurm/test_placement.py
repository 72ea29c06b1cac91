"""A cluster whose node n1 has an instruction set that n2 lacks. Slurm prefers n2."""

import pytest

from reprise_shim.limits import MOST_MOVES
from testbed import Cluster
from tests.desk import REPRISE
from tests.slurm.batch import (
    STAGES,
    Stories,
    enrich,
    new_desk,
    own_partition,
    reprise_submit,
    submit,
)

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm-placement")]
story = Stories()


@pytest.fixture(scope="module")
def cluster(release):
    nodes = {"n1": "Weight=2 Features=cpu_new,rack1", "n2": "Weight=1 Features=cpu_old,rack2"}
    with Cluster(REPRISE, release=release, nodes=nodes) as cluster:
        enrich(cluster, "n1")
        yield cluster


def _evicted_from_n1(cluster, next_nodes, *flags, script=STAGES, verb=reprise_submit, env=()):
    desk = new_desk(cluster)
    desk.env.update(env)
    options = (own_partition(cluster, desk, "n1"), "--time=10", *flags)
    job = verb(cluster, script, *options, desk=desk).wait_for("stage 0")
    job.send_next_to(next_nodes)
    job.run_out_of_time()
    return job.restarted()


@story
def it_moves_on_from_a_node_that_does_not_fit(cluster):
    for _ in range(4):  # Slurm only prefers n2, and passes it over while it is busy.
        job = _evicted_from_n1(cluster, "n1,n2")
        job.finishes()
        if job["Restarts"] != "1":
            break
    assert job["Restarts"] == "2"
    assert (job["NodeList"], job["ExcNodeList"]) == ("n1", "n2")


@story
def a_last_line_moves_on_too(cluster):
    job = _evicted_from_n1(cluster, "n1,n2", script=f"reprise run -- {STAGES}", verb=submit)
    job.finishes()
    assert job["NodeList"] == "n1"


@story
def named_kinds_of_node_spare_it_the_detour(cluster):
    job = _evicted_from_n1(cluster, "n1,n2", env={"REPRISE_NODE_KINDS": "cpu_*"})
    job.finishes(restarts=1)
    assert job["NodeList"] == "n1"


@story
def with_nowhere_to_go_it_is_refused_and_kept(cluster):
    job = _evicted_from_n1(cluster, "n2")
    assert job.ends("FAILED", 1)["ExitCode"] == "125:0"
    assert "lacks avx1024" in job.read("err")
    assert f"--name {job.name} to a node like n1" in job.read("err")
    assert "stage 0" in job.read("out")
    (listed,) = job.listed()
    assert listed["checkpoints"]
    assert (listed["node"], listed["slices"], listed["seconds_at_risk"]) == ("n1", 1, 0)


@story
def its_moves_are_bounded(cluster):
    """Forgetting each exclusion makes n2 one misfit after another, while n1 stays taken."""
    desk = new_desk(cluster)
    options = (own_partition(cluster, desk, "n1"), "--gres=gpu:2")
    script = f"env -u CUDA_VISIBLE_DEVICES {STAGES}"
    job = reprise_submit(cluster, script, *options, "--time=10", desk=desk).wait_for("stage 0")
    taker = submit(cluster, "sleep infinity", *options, "--nodelist=n1")
    job.send_next_to("n1,n2")
    job.run_out_of_time()
    job.restarted()
    for moves in range(1, MOST_MOVES + 1):
        job.restarted(1 + moves).until(lambda: job["ExcNodeList"] == "n2", "the exclusion")
        job.update("ExcNodeList=")
    assert job.ends("FAILED", 1 + MOST_MOVES)["ExitCode"] == "125:0"
    assert f"has been moved {MOST_MOVES} times in vain" in job.read("err")
    assert job.listed()[0]["slices"] == 1
    taker.cancel()
    again = ("--name", job.name, "--nodelist=n1")
    reprise_submit(cluster, script, *options, *again, desk=desk).finishes(restarts=0)


@story
def a_portable_job_fits_the_older_node(cluster):
    script = f"echo $ATEN_CPU_CAPABILITY >told\n{STAGES}"
    job = _evicted_from_n1(cluster, "n2", "--portable", script=script)
    job.finishes(restarts=1)
    assert job.read("told") == "avx2\n"


test_story = story.test()
