"""Whatever fails, every process runs again, or the caller is told that it never will."""

import os
import signal

import psutil
import pytest

from reprise_agent.gpu.errors import Wrecked
from reprise_agent.gpu.steps import Gpus
from reprise_proto.errors import RepriseError
from testbed import wait_until
from tests.gpu.bench import both_back_ends

pytestmark = pytest.mark.gpu

# Calls that should succeed get as long as this too, so it must be ample on a busy machine.
HANG = {"query": 5, "lock": 0.1, "copy": 5}


def failure(job, gpus):
    with pytest.raises(RepriseError) as caught, job.suspended(gpus):
        pytest.fail("it was suspended")
    return caught.value


@both_back_ends
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (("lock", "needs", 3_600_000), "could not lock rank2 .*NOT_READY"),
        (("checkpoint", "error", 801), "could not checkpoint rank2 .*NOT_SUPPORTED"),
        (("thread", "error", 304), "whether rank2 .*OPERATING_SYSTEM"),
    ],
    ids=["lock", "checkpoint", "query"],
)
def test_one_process_of_four_fails(start, node, gpus_on, undisturbed, fault, said):
    job = start(node, "--ranks=4")
    node.fault(*fault, process="rank2")
    with pytest.raises(RepriseError, match=said), job.suspended(gpus_on(node)):
        pass
    assert job.finish() == undisturbed("--ranks=4")


def test_a_lock_may_take_longer_than_criu_would_wait(start, node, gpus_on):
    job = start(node)
    node.fault("lock", "needs", 15_000)
    with job.suspended(gpus_on(node)) as suspension:
        assert suspension.state.cuda_pids


@both_back_ends
def test_a_query_hangs(start, node, gpus_on):
    job = start(node)
    node.fault("thread", "hang")
    assert "did not answer" in failure(job, gpus_on(node, **HANG)).what
    job.advance(2)


def test_with_one_rank_locked_every_call_on_another_hangs(start, node, gpus_on):
    job = start(node, "--ranks=2")
    for call in ("lock", "unlock", "state"):
        node.fault(call, "hang", process="rank1")
    error = failure(job, gpus_on(node, **HANG))
    assert not isinstance(error, Wrecked)
    assert "NCCL" in error.cure
    job.advance(2)


def test_checkpoints_run_side_by_side_and_may_hang(start, node, gpus_on):
    job = start(node, "--ranks=2")
    node.fault("checkpoint", "hang", process="rank0")
    assert not isinstance(failure(job, gpus_on(node, **HANG)), Wrecked)
    assert ("checkpoint", "rank1", 0) in node.calls()
    job.advance(2)


def test_nvml_hangs(start, node, gpus_on):
    job = start(node)
    node.fault("nvml", "hang")
    assert "NVML did not list" in failure(job, gpus_on(node, query=0.5)).what


@both_back_ends
@pytest.mark.parametrize("call", ["checkpoint", "restore"])
def test_a_driver_that_cannot_roll_back_wrecks_the_job(start, node, gpus_on, call):
    job = start(node, "--ranks=2")
    node.fault(call, "wreck", 2, process="rank1")
    with pytest.raises(Wrecked, match=r"back to rank1 [^;]*$"), job.suspended(gpus_on(node)):
        pass


def test_an_unlock_that_fails_once_is_repeated(start, node, gpus_on):
    job = start(node)
    node.fault("unlock", "error", 304, once=True)
    with job.suspended(gpus_on(node)):
        pass
    assert [call.result for call in node.calls() if call.name == "unlock"] == [304, 0]
    job.advance(2)


def test_a_failed_dump_leaves_the_job_running(start, node, gpus_on, undisturbed):
    job = start(node)
    with pytest.raises(KeyboardInterrupt), job.suspended(gpus_on(node)):
        raise KeyboardInterrupt
    assert job.finish() == undisturbed()


def test_a_stopped_process_is_named_at_once(start, node, gpus_on):
    job = start(node)
    os.kill(rank := job.pid_of("rank0"), signal.SIGSTOP)
    wait_until(lambda: psutil.Process(rank).status() == psutil.STATUS_STOPPED)
    assert f"rank0 (pid {rank}) is stopped" in failure(job, gpus_on(node)).what


@pytest.mark.parametrize("entries", [1, 2, None], ids=["before-lock", "locked", "checkpointed"])
def test_the_journal_thaws_a_job_whose_worker_died(start, node, gpus_on, undisturbed, entries):
    job, gpus = start(node, "--ranks=2"), gpus_on(node)
    path = job.folder / "journal"
    if (worker := os.fork()) == 0:
        written = []

        def journal(text):
            path.write_text(text)
            written.append(text)
            if len(written) == entries:
                os._exit(0)

        try:
            with job.suspended(gpus, journal):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(worker, 0)[1] == 0
    for _ in range(2):
        gpus.thaw(path.read_text())
    assert job.finish() == undisturbed("--ranks=2")
    calls = node.calls()
    gpus.thaw(path.read_text())
    assert node.calls() == calls


def test_a_missing_program_is_named(start, node, gpus_on, tmp_path):
    gpus = Gpus(gpus_on(node)._spawn, tmp_path / "absent", may_raise_memory=False)
    assert "absent, which is not a program" in failure(start(node), gpus).what


def test_without_the_bindings_the_program_on_the_path_is_used(
    start, node, gpus_on, standin, monkeypatch
):
    job = start(node)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "reprise-agent[gpu]" in failure(job, gpus_on(node)).cure
    monkeypatch.setenv("PATH", str(standin.folder), prepend=os.pathsep)
    with job.suspended(gpus_on(node)) as suspension:
        assert suspension.state.cuda_pids


@both_back_ends
@pytest.mark.parametrize("evicted", [False, True])
def test_a_process_that_finishes_before_it_answers(start, node, gpus_on, undisturbed, evicted):
    job, gpus = start(node), gpus_on(node)
    node.fault("unlock", "mute")
    if evicted:
        state = job.evict(gpus, node)
        job.allow(6)
        job.restore(gpus, node, state, {})
    else:
        with job.suspended(gpus):
            job.allow(6)
    assert [call.result for call in node.calls() if call.name == "unlock"] == [304]
    assert job.finish() == undisturbed()
