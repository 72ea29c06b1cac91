"""A driver that lies, dawdles, kills, or unmaps under the job's feet."""

import contextlib
import os

import pytest

from reprise_agent.gpu.errors import RetryRestore, Wrecked
from reprise_agent.linux.freezer import frozen
from reprise_proto.errors import RepriseError
from tests.gpu.bench import both_back_ends, no_phase

pytestmark = pytest.mark.gpu


def never_frozen(pids, spared):
    @contextlib.contextmanager
    def thawed():
        with frozen(pids, spared) as threads:
            threads.thaw()
            yield threads

    return thawed()


@both_back_ends
def test_a_checkpoint_that_did_nothing_is_not_dumped(start, node, gpus_on, undisturbed):
    job = start(node, "--ranks=2", "--workers=1")
    node.fault("checkpoint", "idle", process="rank1")
    refusal = pytest.raises(RepriseError, match=r"checkpointed rank1 .*still on its GPU")
    with refusal, job.suspended(gpus_on(node)):
        pytest.fail("it was suspended")
    assert job.finish() == undisturbed("--ranks=2", "--workers=1")


def test_a_restore_that_did_nothing_is_not_unlocked(start, node, gpus_on, undisturbed):
    job, gpus = start(node), gpus_on(node)
    state = job.evict(gpus, node)
    node.fault("restore", "idle", once=True)
    with pytest.raises(RetryRestore, match="reported that it had restored"):
        job.restore(gpus, node, state, {})
    assert "unlock" not in [call.name for call in node.calls()]
    job.kill()
    job.restore(gpus, node, state, {})
    assert job.finish() == undisturbed()


def test_a_job_that_was_not_given_its_gpu_back_is_wrecked(start, node, gpus_on):
    job = start(node)
    node.fault("restore", "idle")
    with pytest.raises(Wrecked, match="back to rank0"), job.suspended(gpus_on(node)):
        pass


@both_back_ends
def test_a_late_copy_runs_on_while_it_moves(start, node, gpus_on, undisturbed):
    job = start(node)
    node.fault("checkpoint", "slow", 5000)
    with job.suspended(gpus_on(node, copy=3)):
        assert ("checkpoint", "rank0", 0) in node.calls()
    assert job.finish() == undisturbed()


def test_answers_that_are_out_of_step_are_not_believed(start, node, gpus_on, undisturbed):
    job = start(node)
    node.fault("answers", "untagged")
    node.fault("checkpoint", "stall", 4000, once=True)
    with pytest.raises(RepriseError, match="did not answer"), job.suspended(gpus_on(node, copy=3)):
        pytest.fail("it was suspended")
    job.advance(2)
    node.fault("checkpoint", "stall", 1000)
    job.restore(gpus := gpus_on(node), node, job.evict(gpus, node), {})
    assert job.finish() == undisturbed()


def test_a_process_that_dies_of_its_lock_is_named(start, node, gpus_on):
    job = start(node, "--ranks=2")
    node.fault("lock", "crash", process="rank1")
    refusal = pytest.raises(RepriseError, match=r"rank1 .* ended while CUDA was locking it")
    with refusal, job.suspended(gpus_on(node)):
        pytest.fail("it was suspended")
    assert "checkpoint" not in [call.name for call in node.calls()]


def test_a_process_whose_cuinit_failed_is_never_locked(start, node, gpus_on, undisturbed):
    job, gpus = start(node, "--monitor", "--hidden"), gpus_on(node, start=0)
    job.restore(gpus, node, job.evict(gpus, node), {})
    assert "monitor" not in [call.process for call in node.calls()]
    assert job.finish() == undisturbed("--monitor", "--hidden")


def test_no_thread_maps_memory_where_the_gpu_was(start, node, gpus_on, undisturbed):
    job, gpus = start(node, "--thread=maps"), gpus_on(node)
    node.fault("checkpoint", "gap", 200)
    with job.suspended(gpus):
        pass
    job.restore(gpus, node, job.evict(gpus, node), {})
    assert job.finish() == undisturbed()


def test_one_that_has_is_never_restored_over(start, node, gpus_on):
    job = start(node, "--thread=maps")
    node.fault("checkpoint", "gap", 500)
    suspended = gpus_on(node).suspended(job.pids, print, no_phase, freeze=never_frozen)
    with pytest.raises(Wrecked, match="has mapped memory where"), suspended:
        pytest.fail("it was suspended")
    assert "restore" not in [call.name for call in node.calls()]


def test_a_driver_that_reserves_nothing_is_refused_in_time(start, node, gpus_on, undisturbed):
    job = start(node, "--thread=maps")
    node.fault("checkpoint", "holes")
    with pytest.raises(RepriseError, match="free for other uses"), job.suspended(gpus_on(node)):
        pytest.fail("it was suspended")
    assert job.finish() == undisturbed()


def test_a_frozen_thread_holds_a_lock_that_the_driver_needs(start, node, gpus_on, undisturbed):
    job = start(node, "--thread=heap")
    with job.suspended(gpus_on(node, copy=30)):
        pass
    assert job.finish() == undisturbed()


def test_pinned_memory_counts_towards_the_room_for_a_restore(start, node, gpus_on):
    job = start(node)
    with open(f"/proc/{job.pid_of('rank0')}/status") as status:
        sizes = {
            name: 1024 * int(size.split()[0])
            for name, size in (line.split(":") for line in status if line.startswith("Rss"))
        }
    with job.suspended(gpus_on(node)) as suspension:
        assert sizes["RssShmem"] >= 2 << 20
        least = sizes["RssAnon"] + sizes["RssShmem"] + suspension.state.gpus[0].used_bytes
        assert suspension.state.host_bytes >= least - os.sysconf("SC_PAGESIZE") * 64
