"""A driver that lies, dawdles, kills, or unmaps under the job's feet."""

import contextlib
import os

import pytest

from reprise_agent.gpu.addresses import guarded, occupied
from reprise_agent.gpu.errors import RetryRestore, Wrecked
from reprise_agent.linux.freezer import frozen
from reprise_core.linux import maps, processes
from reprise_proto.errors import RepriseError
from testbed import wait_until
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


def fills(job, state):
    """Waits until its thread has mapped memory where the driver reserved nothing."""
    ranges = [(each.start, each.end) for each in state.exposed]
    assert ranges
    wait_until(lambda: occupied(job.pid_of("rank0"), ranges), 60, "a page at such an address")


def is_stopped(job):
    return wait_until(lambda: processes.stat(job.pid_of("rank0")).state == "T", 30, "its stop")


def test_one_that_has_is_never_restored_over_while_it_runs(start, node, gpus_on):
    job = start(node, "--thread=maps")
    node.fault("checkpoint", "gap", 500)
    suspended = gpus_on(node).suspended(job.pids, print, no_phase, freeze=never_frozen)
    with pytest.raises(Wrecked, match="has mapped memory where") as wreck, suspended:
        pytest.fail("it was suspended")
    assert "where its GPU had just been" in str(wreck.value.__context__)
    assert "restore" not in [call.name for call in node.calls()]


@pytest.mark.parametrize("freeze", [frozen, never_frozen])
def test_a_restored_process_is_checkpointed_again(start, node, gpus_on, undisturbed, freeze):
    job, gpus, exposed = start(node), gpus_on(node), []
    for _ in range(3):
        with gpus.suspended(job.pids, print, no_phase, freeze=freeze) as suspension:
            exposed.append([(each.start, each.end) for each in suspension.state.exposed])
    assert [*map(len, exposed)] == [0, 2, 2]
    assert exposed[1][0] == exposed[2][0] == (0x200600000, 0x200800000)
    assert job.finish() == undisturbed()


def test_a_thread_may_take_an_address_that_the_driver_has_left(start, node, gpus_on, undisturbed):
    job, gpus = start(node, "--thread=maps"), gpus_on(node)
    with job.suspended(gpus):
        pass
    with job.suspended(gpus) as suspension:
        fills(job, suspension.state)
    with job.suspended(gpus) as suspension:
        fills(job, suspension.state)
        assert job.dump(node, suspension.criu_arguments) is None
        suspension.job_ended()
    job.restore(gpus, node, suspension.state, {})
    assert job.finish() == undisturbed()


def test_the_driver_may_use_such_an_address_itself(start, node, gpus_on, undisturbed):
    job, gpus = start(node, "--thread=maps"), gpus_on(node)
    node.fault("checkpoint", "reuses")
    for _ in range(2):
        with job.suspended(gpus):
            pass
    job.restore(gpus, node, job.evict(gpus, node), {})
    assert job.finish() == undisturbed()


def test_a_driver_that_reserves_nothing_harms_no_quiet_job(start, node, gpus_on, undisturbed):
    job = start(node)
    node.fault("checkpoint", "holes")
    with job.suspended(gpus_on(node)) as suspension:
        assert suspension.state.exposed
    assert job.finish() == undisturbed()


def test_a_job_whose_memory_it_overwrites_never_runs_on(start, node, gpus_on):
    job = start(node, "--thread=maps")
    node.fault("checkpoint", "holes")
    wrecked = pytest.raises(Wrecked, match=r"rank0 .* has mapped memory where")
    with wrecked, job.suspended(gpus_on(node)) as suspension:
        fills(job, suspension.state)
    assert is_stopped(job)
    assert "unlock" not in [call.name for call in node.calls()]


def test_one_that_dies_as_its_threads_are_let_go_is_wrecked(start, node):
    job = start(node)
    pid = job.pid_of("rank0")

    def restore(threads):
        with guarded({pid: maps.anonymous(pid)}, threads, lambda pid: Wrecked(f"pid {pid}")):
            threads.thaw()
            job.kill()

    with frozen([pid], set()) as threads:
        assert threads.held
        with pytest.raises(Wrecked, match=f"pid {pid}"):
            restore(threads)


def test_an_image_whose_memory_it_overwrites_never_runs(start, node, gpus_on):
    job, gpus = start(node, "--thread=maps"), gpus_on(node)
    node.fault("checkpoint", "holes")
    with job.suspended(gpus) as suspension:
        fills(job, suspension.state)
        assert job.dump(node, suspension.criu_arguments) is None
        suspension.job_ended()
    with pytest.raises(RepriseError, match="has mapped memory where") as refusal:
        job.restore(gpus, node, suspension.state, {})
    assert not isinstance(refusal.value, RetryRestore)
    assert is_stopped(job)
    assert "unlock" not in [call.name for call in node.calls()]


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
