"""Off the GPUs, through real CRIU, and onto GPUs again."""

import pytest

from reprise_agent.gpu.errors import RetryRestore
from reprise_proto.errors import RepriseError
from tests.gpu.bench import both_back_ends

pytestmark = pytest.mark.gpu


def visible(value):
    return {"CUDA_VISIBLE_DEVICES": value}


def test_criu_refuses_a_job_that_is_on_its_gpu(start, node):
    assert "Can't handle non-regular mapping" in start(node).dump(node)


@both_back_ends
def test_all_are_locked_before_any_is_checkpointed(start, node, gpus_on, undisturbed):
    job = start(node, "--ranks=3", "--gpus=2")
    with job.suspended(gpus_on(node)) as suspension:
        assert sorted(suspension.state.cuda_pids) == sorted(job.pids()[1:])
        assert [gpu.used_bytes for gpu in suspension.state.gpus] == [6 << 20] * 2
        assert suspension.criu_arguments == []
    made = [call.name for call in node.calls() if call.name != "state"]
    steps = ["lock", "checkpoint", "restore", "unlock"]
    assert made == [step for step in steps for _ in range(3)]
    assert job.finish() == undisturbed("--ranks=3", "--gpus=2")


@both_back_ends
def test_job_lands_on_its_new_allocation(start, new_node, gpus_on, undisturbed):
    old, new = new_node(4), new_node(4)
    job = start(old, "--ranks=2", "--gpus=2", visible="2,0")
    job.restore(gpus_on(new), new, job.evict(gpus_on(old), old), visible("1,3"))
    assert job.finish() == undisturbed("--ranks=2", "--gpus=2")
    assert job.log() == [
        "start",
        f"{old.uuids[2]} {old.uuids[0]}",
        *[f"{new.uuids[1]} {new.uuids[3]}"] * 5,
    ]


def test_job_moves_again_and_again(start, new_node, gpus_on, undisturbed):
    node = new_node(4)
    gpus = gpus_on(node)
    job = start(node, visible="0")
    # The first eviction knows the allocation from the job, the second is told, the third is not.
    for step, known, given in ((2, None, 3), (3, visible("3"), 1), (4, None, 2)):
        job.restore(gpus, node, job.evict(gpus, node, known), visible(node.uuids[given]))
        job.advance(step)
        assert job.gpus() == [node.uuids[given]]
    assert job.finish() == undisturbed()


def test_job_moves_between_device_cgroups(start, new_node, gpus_on):
    old, new = new_node(4), new_node(8)
    old.confine(1)
    new.confine(6)
    job = start(old, visible="0")
    job.restore(gpus_on(new), new, job.evict(gpus_on(old), old), visible("0"))
    job.advance(2)
    assert job.gpus() == [new.uuids[6]]


def test_driver_570_restores_in_place_and_refuses_to_move(start, node, gpus_on, undisturbed):
    node.configure(driver="570.86.10")
    job, gpus = start(node, visible="0"), gpus_on(node)
    state = job.evict(gpus, node)
    assert [misfit.rule for misfit in gpus.misfits(state, visible("1"))] == ["gpu-move"]
    with pytest.raises(RepriseError, match="gpu-move"):
        job.restore(gpus, node, state, visible("1"))
    job.restore(gpus, node, state, visible("0"))
    assert job.finish() == undisturbed()


def test_a_gpu_filled_by_another_job_is_a_misfit(start, node, gpus_on):
    job, gpus = start(node, "--megabytes=16", visible="0"), gpus_on(node)
    state = job.evict(gpus, node)
    start(node, "--megabytes=250", visible="1")
    assert [misfit.rule for misfit in gpus.misfits(state, visible("1"))] == ["gpu-memory"]
    assert gpus.misfits(state, visible("0")) == []


@both_back_ends
def test_a_failed_restore_is_retried_from_the_image(start, node, gpus_on, undisturbed):
    job, gpus = start(node, "--ranks=2"), gpus_on(node)
    state = job.evict(gpus, node)
    node.fault("restore", "wreck", 2, process="rank1", once=True)
    with pytest.raises(RetryRestore, match="OUT_OF_MEMORY"):
        job.restore(gpus, node, state, {})
    assert "unlock" not in [call.name for call in node.calls()]
    job.kill()
    job.restore(gpus, node, state, {})
    assert job.finish() == undisturbed("--ranks=2")


def test_a_process_that_ended_before_the_dump_is_not_missed(start, node, gpus_on):
    job, gpus = start(node), gpus_on(node)
    state = job.evict(gpus, node)
    state.cuda_pids.append(1 << 23)
    job.restore(gpus, node, state, {})
    job.advance(2)


def test_job_that_has_not_touched_its_gpu(start, node, gpus_on, undisturbed):
    job, gpus = start(node, "--late", visible="1"), gpus_on(node)
    state = job.evict(gpus, node)
    assert [misfit.rule for misfit in gpus.misfits(state, visible("0"))] == ["gpu-numbering"]
    job.restore(gpus, node, state, visible("1"))
    assert job.finish() == undisturbed("--late")
    assert node.calls() == []
