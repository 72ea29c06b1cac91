"""GPU memory that goes to the image and back with no copy in the job's RAM."""

from pathlib import Path

import psutil
import pytest

from reprise_agent.gpu.errors import RetryRestore, Wrecked
from reprise_proto.errors import RepriseError
from tests.gpu.bench import Streams

pytestmark = pytest.mark.gpu

JOB = "--ranks=2", "--gpus=2", "--megabytes=18", "--full"
DRIVER = "615.71.09"


@pytest.fixture
def node(new_node):
    (node := new_node()).configure(driver=DRIVER)
    return node


@pytest.fixture
def gpus(gpus_on, node, tmp_path):
    return gpus_on(node, spool=tmp_path)


def test_no_second_copy_and_each_gpus_memory_finds_its_successor(
    start, node, gpus, new_node, gpus_on, undisturbed
):
    job, image, new = start(node, *JOB), Streams(), new_node(4)
    new.configure(driver=DRIVER)

    def anonymous():
        used = psutil.Process(job.pid_of("rank0")).memory_info()
        return used.rss - used.shared

    before = anonymous()
    with job.suspended(gpus, sink=image):
        assert anonymous() - before < 4 << 20
    job.advance(2)
    state = job.evict(gpus, node, sink=image)
    assert [each.size for each in state.exported] == [18 << 20] * 4
    job.restore(gpus_on(new), new, state, {"CUDA_VISIBLE_DEVICES": "3,1"}, image)
    assert job.finish() == undisturbed(*JOB)
    assert job.gpus() == [new.uuids[3], new.uuids[1]]


def test_a_store_that_fails_midway_leaves_the_job_running(start, node, gpus, undisturbed):
    class Failing(Streams):
        def add_pieces(self, name, size, pieces):
            next(iter(pieces))
            raise RepriseError("the store is full.")

    job = start(node, *JOB)
    with pytest.raises(RepriseError, match="is full"), job.suspended(gpus, sink=Failing()):
        pytest.fail("it was dumped")
    assert job.finish() == undisturbed(*JOB)


def test_a_refusal_or_a_spool_without_room_leaves_the_job_running(
    start, node, gpus, gpus_on, undisturbed
):
    job, nowhere = start(node, *JOB), gpus_on(node, spool=Path("/nonexistent"))
    with pytest.raises(RepriseError, match="spool"), job.suspended(nowhere, sink=Streams()):
        pytest.fail("it was dumped")
    node.fault("checkpoint", "error", 801, process="rank1")
    with pytest.raises(RepriseError, match=r"rank1.*NOT_SUPP"), job.suspended(gpus, sink=Streams()):
        pytest.fail("it was dumped")
    assert job.finish() == undisturbed(*JOB)


@pytest.mark.parametrize("call", ["copy", "complete"])
def test_memory_that_did_not_come_back_is_never_unlocked(start, node, gpus, call):
    job = start(node)
    with pytest.raises(Wrecked, match="back to rank0"), job.suspended(gpus, sink=Streams()):
        node.fault(call, "error", 304)
    assert "unlock" not in [made.name for made in node.calls()]


def test_after_the_workers_death_the_job_is_not_let_run_without_its_memory(start, node, gpus):
    job, entries = start(node), []
    with job.suspended(gpus, entries.append, sink=Streams()) as suspension:
        suspension.job_ended()
    with pytest.raises(Wrecked, match="custom storage"):
        gpus.thaw(entries[-1])
    assert "unlock" not in [made.name for made in node.calls()]


def test_another_size_at_the_restore_is_refused(start, node, gpus):
    job, image = start(node), Streams()
    state = job.evict(gpus, node, sink=image)
    state.exported[0].size -= 4096
    with pytest.raises(RetryRestore, match="asks for"):
        job.restore(gpus, node, state, {}, image)


def test_an_older_driver_copies_into_ram(start, node, gpus):
    node.configure()
    with start(node).suspended(gpus, sink=(image := Streams())) as suspension:
        assert (image, [*suspension.state.exported]) == ({}, [])
