"""Processes that hold NVIDIA devices without being CUDA processes."""

import pytest

from reprise_agent.gpu.errors import RetryCheckpoint
from reprise_proto.errors import RepriseError
from testbed import wait_until
from tests.gpu.bench import both_back_ends, no_phase

pytestmark = pytest.mark.gpu

NVML_ERROR_UNKNOWN = "999"


@pytest.mark.parametrize(
    ("option", "complaint"),
    [("--workers=2", "Can't handle non-regular mapping"), ("--monitor", "Can't dump file")],
)
def test_criu_alone_refuses_them(start, node, gpus_on, option, complaint):
    job = start(node, option)
    with job.suspended(gpus_on(node)):
        assert complaint in job.dump(node)


@both_back_ends
def test_workers_and_a_monitor_move_twice(start, new_node, gpus_on, undisturbed):
    options = ("--workers=2", "--monitor")
    nodes = [new_node() for _ in range(3)]
    job = start(nodes[0], *options)
    # After a checkpoint that it outlives, the workers no longer share their parent's descriptors.
    with job.suspended(gpus_on(nodes[0])):
        pass
    for step, old, new in zip((2, 3), nodes, nodes[1:], strict=False):
        job.restore(gpus_on(new), new, job.evict(gpus_on(old), old), {})
        job.advance(step)
        assert job.gpus() == new.uuids[:1]
    assert job.finish() == undisturbed(*options)
    assert job.log("monitor") == ["0", *[NVML_ERROR_UNKNOWN] * 5]


def test_a_monitor_alone_needs_no_gpu_to_come_back(start, new_node, gpus_on):
    old, new = new_node(), new_node(0)
    job = start(old, "--ranks=0", "--monitor")
    job.restore(gpus_on(new), new, job.evict(gpus_on(old), old), {})
    assert job.finish().endswith("6: watching\n")


def test_cuda_started_behind_our_back_is_not_let_through(start, node, gpus_on, undisturbed):
    options = ("--ranks=2", "--late", "--monitor")
    job = start(node, *options)
    gpus = gpus_on(node)

    def overtaken_dump(arguments):
        job.allow(2)
        wait_until(lambda: len(job.log("rank1")) == 2)
        assert "Can't dump file" in job.dump(node, arguments)
        raise RepriseError("CRIU failed.")

    with pytest.raises(RetryCheckpoint, match="rank1"), job.suspended(gpus) as suspension:
        overtaken_dump(suspension.criu_arguments)
    job.restore(gpus, node, job.evict(gpus, node), {})
    assert job.finish() == undisturbed(*options)


def test_a_process_inside_cuinit_is_waited_for(start, node, gpus_on, undisturbed):
    job = start(node, "--late")
    node.fault("init", "hang", process="rank0")
    job.allow(2)
    wait_until(node.calls)
    counts = iter(range(3))

    def list_pids():
        if next(counts, None) is None:
            node.mend()
        return job.pids()

    with gpus_on(node, start=60).suspended(list_pids, print, no_phase) as suspension:
        assert suspension.state.cuda_pids == [job.pid_of("rank0")]
    assert job.finish() == undisturbed("--late")


def test_a_process_that_starts_cuda_during_the_copy_gets_its_own_round(start, node, gpus_on):
    job = start(node, "--ranks=2", "--late")

    def journal(text):
        if node.calls():
            job.allow(2)
            wait_until(lambda: len(job.log("rank1")) == 2)

    with job.suspended(gpus_on(node), journal) as suspension:
        assert suspension.state.cuda_pids == [job.pid_of("rank0"), job.pid_of("rank1")]
        assert suspension.state.gpus[0].used_bytes == 4 << 20
        assert not suspension.state.leftovers
    job.advance(3)


@pytest.mark.parametrize("pid_offset", [0, 1 << 23])
def test_a_cuda_process_that_the_driver_disowns_is_refused(start, node, gpus_on, pid_offset):
    job = start(node)
    node.fault("thread", "error", 3)
    node.fault("nvml", "pid-offset", pid_offset)
    refusal = pytest.raises(RepriseError, match=r"rank0 \(pid \d+\) uses a GPU, but")
    with refusal, job.suspended(gpus_on(node, start=0)):
        pass
    job.advance(2)
