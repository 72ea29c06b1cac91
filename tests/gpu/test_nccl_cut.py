"""The gate and the cut, on random programs of the stand-in NCCL."""

import contextlib
import os
import random
import time

import pytest

from reprise_agent.gpu import cut
from reprise_agent.gpu.errors import Wrecked
from reprise_agent.gpu.gate import Gate, State, find_gates
from reprise_agent.gpu.holders import find_holders
from reprise_proto.errors import RepriseError
from testbed import wait_until
from tests.gpu.bench import no_phase
from tests.gpu.ranks import SUSPENDS, Ranks, steps_in

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]


@pytest.fixture
def node(new_node):
    return new_node(8)


@pytest.fixture
def new_ranks(standin, node, tmp_path):
    jobs = []

    def start(*options, **how):
        jobs.append(job := Ranks(tmp_path / f"ranks{len(jobs)}"))
        job.options = options
        return job.begin(node, standin, *options, **how)

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def assert_unharmed(new_ranks):
    def check(job):
        output, results = job.go_on().end()
        plain = new_ranks(*job.options, f"--steps={steps_in(output)}", gated=False)
        (plain.folder / "go").touch()
        assert (output, results) == plain.wait()
        assert len(results) == len((job.folder / "starts").read_text())

    return check


def programs(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", programs(3, 28))
def test_a_random_program_is_cut_at_random_moments(new_ranks, node, gpus_on, assert_unharmed, seed):
    options = [f"--seed={seed}", f"--ranks={2 + seed % 7}", *["--oddity=remake"] * (seed % 2)]
    job = new_ranks(*options, env=SUSPENDS if seed % 3 == 2 else {})
    for _ in range(3):
        with job.go_on().suspended(gpus_on(node)) as suspension:
            assert len(suspension.state.cuda_pids) == 2 + seed % 7
    assert_unharmed(job)


@pytest.mark.parametrize("seed", programs(1, 14))
def test_late_readings_only_delay_the_cut(new_ranks, assert_unharmed, monkeypatch, seed):
    job, draw, read = (
        new_ranks(f"--seed={seed}", f"--ranks={8 - seed % 7}"),
        random.Random(seed),
        Gate.read,
    )
    monkeypatch.setattr(Gate, "read", lambda gate: (read(gate), time.sleep(draw.random() / 200))[0])

    def find():
        return find_gates(find_holders(job.pids()))

    for _ in range(10):
        job.go_on()
        gates = cut.reach_cut(find, cut.alone, 300)
        reached = cut.Counts([read(gate) for gate in gates])
        members = [member for process in reached.processes for member in process.members]
        assert all(member.counts == reached.targets(member) for member in members)
        for gate in gates:
            gate.set_state(State.OPEN)
    assert_unharmed(job)


def test_stopping_each_rank_at_its_next_call_hangs(
    new_ranks, node, gpus_on, assert_unharmed, monkeypatch
):
    def stop_at_next_call(find, exchange, seconds):
        for gate in (gates := find()):
            gate.set_state(State.SEALED)
        (job.folder / "go").touch()  # Any sooner, and the idler could catch up.
        return gates

    job = new_ranks("--ranks=2", "--oddity=idler")
    wait_until((job.folder / "idling").exists)

    def idler_is_behind():
        counts = cut.Counts([gate.read() for gate in find_gates(find_holders(job.pids()))])
        if any(process.busy for process in counts.processes):  # Counted, but not yet on the GPU.
            return False
        return any(said.startswith("rank1") and "behind" in said for said in counts.hindrances())

    wait_until(idler_is_behind)

    with monkeypatch.context() as patch:
        patch.setattr("reprise_agent.gpu.suspension.reach_cut", stop_at_next_call)
        with (
            pytest.raises(RepriseError, match="NOT_READY"),
            job.suspended(gpus_on(node, lock=1)),
        ):
            pytest.fail("it was suspended")
    assert_unharmed(job)


def test_no_cut_in_time_names_who_is_behind(new_ranks, node, gpus_on, assert_unharmed):
    job = new_ranks("--ranks=3", "--oddity=idler")
    wait_until((job.folder / "idling").exists)
    behind = (
        r"rank1 \(pid \d+\) on .* is behind: as rank 1 of 3 it has issued \d+ of \d+ collectives"
    )
    with pytest.raises(RepriseError, match=behind), job.suspended(gpus_on(node, cut=2)):
        pytest.fail("it was suspended")
    assert node.calls() == []
    (job.folder / "go").touch()
    assert_unharmed(job)


def test_no_communicator_is_suspended_that_some_ranks_have_destroyed(
    new_ranks, node, gpus_on, assert_unharmed
):
    job = new_ranks("--ranks=3", "--oddity=keeper", env=SUSPENDS).go_on()
    behind = "rank1 .* is behind: as rank 1 of 3 it has yet to destroy a communicator"
    with pytest.raises(RepriseError, match=behind), job.suspended(gpus_on(node, cut=1)):
        pytest.fail("it was suspended")
    (job.folder / "go").touch()
    with job.suspended(gpus_on(node)) as suspension:
        assert len(suspension.state.cuda_pids) == 3
    assert_unharmed(job)


def test_over_sockets_such_a_communicator_is_no_hindrance(
    new_ranks, node, gpus_on, assert_unharmed
):
    job = new_ranks("--ranks=3", "--oddity=keeper").go_on()
    with job.suspended(gpus_on(node)) as suspension:
        assert len(suspension.state.cuda_pids) == 3
    assert_unharmed(job)


@pytest.mark.parametrize("env", [{}, SUSPENDS], ids=["sockets", "suspends"])
@pytest.mark.parametrize("moment", ["closing", "cut", "copied"])
def test_a_dead_worker_leaves_no_gate_shut(new_ranks, node, gpus_on, assert_unharmed, env, moment):
    job, gpus = new_ranks("--ranks=3", env=env).go_on(), gpus_on(node)
    path, gates = job.folder / "journal", find_gates(find_holders(job.pids()))
    if (worker := os.fork()) == 0:

        def exchange(own):
            return os._exit(0) if moment == ("closing" if own else "cut") else [own]

        try:
            with gpus.suspended(job.pids, path.write_text, no_phase, None, exchange):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(worker, 0)[1] == 0
    assert {gate.table.state for gate in gates} - {State.OPEN}
    gpus.thaw(path.read_text())
    assert_unharmed(job)


@pytest.mark.parametrize(
    ("env", "p2p_disabled"),
    [({}, True), (SUSPENDS, False), (SUSPENDS | {"NCCL_P2P_DISABLE": "1"}, True)],
    ids=["old", "suspends", "told-not-to"],
)
def test_the_paths_between_gpus_are_kept_if_nccl_can_suspend(
    new_ranks, node, gpus_on, assert_unharmed, env, p2p_disabled
):
    job = new_ranks("--ranks=2", env=env).go_on()
    with job.suspended(gpus_on(node)):
        pass
    made = [*dict.fromkeys(call.name for call in node.calls() if call.name != "state")]
    driver = ["lock", "checkpoint", "restore", "unlock"]
    assert made == (driver if p2p_disabled else ["suspend", *driver, "resume"])
    assert (job.folder / "p2p-disabled").exists() == p2p_disabled
    assert_unharmed(job)


def test_a_communicator_that_will_not_suspend_goes_on(new_ranks, node, gpus_on, assert_unharmed):
    job = new_ranks("--ranks=2", env=SUSPENDS).go_on()
    node.fault("suspend", "error", 5)
    with pytest.raises(RepriseError, match="could not suspend"), job.suspended(gpus_on(node)):
        pytest.fail("it was suspended")
    node.mend()
    with job.go_on().suspended(gpus_on(node)):
        pass
    assert_unharmed(job)


def test_one_that_will_not_resume_wrecks_the_job(new_ranks, node, gpus_on):
    job = new_ranks("--ranks=2", env=SUSPENDS).go_on()
    node.fault("resume", "error", 1)
    with pytest.raises(Wrecked, match="could not resume"), job.suspended(gpus_on(node)):
        pass


UNASKED = {"_REPRISE_NCCL": "0"}
REFUSED = {
    "unasked": (["--ranks=2"], UNASKED, "2 ranks, which is not set up.*--nccl"),
    "own-interface": (
        ["--ranks=1"],
        UNASKED | {"WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "ib0"},
        "--nccl",
    ),
    "sign-of-peers": (
        ["--ranks=1"],
        UNASKED | {"CUDA_VISIBLE_DEVICES": "0", "PMI_SIZE": "2"},
        "--nccl",
    ),
    "no-parts": (["--ranks=2"], {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}, "as parts"),
    "unseen": (["--ranks=2"], {"LD_PRELOAD": ""}, "whose calls Reprise does not see"),
    "one-gpu": (["--ranks=2", "--gpus", "0", "0"], {}, "2 processes share 1 GPU,"),
    "two-gpus": (["--ranks=3", "--gpus", "0", "1", "1"], {}, "processes share . GPU"),
    "graph": (["--ranks=2", "--oddity=graph"], {}, "collectives in a CUDA graph"),
    "window": (["--ranks=2", "--oddity=window"], {}, "symmetric memory"),
}


@pytest.mark.parametrize(("options", "env", "said"), REFUSED.values(), ids=REFUSED)
def test_what_stays_refused(new_ranks, node, gpus_on, assert_unharmed, options, env, said):
    job = new_ranks(*options, env=env).go_on()
    obstacle = gpus_on(node).obstacles(job.pids())[0]
    assert "--notify" in obstacle.cure
    with pytest.raises(RepriseError, match=f"(?s){said}"), job.suspended(gpus_on(node)):
        pytest.fail("it was suspended")
    assert node.calls() == []
    assert (job.folder / "p2p-disabled").exists() == (not env)
    assert_unharmed(job)


@pytest.mark.parametrize("offset", [0, 1 << 20], ids=["node", "container"])
def test_idle_contexts_on_the_first_gpu_are_no_obstacle(new_ranks, node, gpus_on, offset):
    job = new_ranks("--ranks=3", "--stray").go_on()
    node.fault("nvml", "pid-offset", offset)
    assert gpus_on(node).obstacles(job.pids()) == []


def test_ranks_that_share_a_gpu_would_die_of_a_checkpoint(new_ranks, node, gpus_on, monkeypatch):
    job = new_ranks("--ranks=2", "--gpus", "0", "0").go_on()
    for module in ("cut", "obstacles"):
        monkeypatch.setattr(f"reprise_agent.gpu.{module}.shared_gpu", lambda processes: None)
    with contextlib.suppress(Wrecked), job.suspended(gpus_on(node)):  # It may die that soon.
        pass
    wait_until(lambda: "unspecified launch failure" in job.output())


def test_a_rank_outside_the_job_is_named(new_ranks, node, gpus_on, assert_unharmed):
    job = new_ranks("--ranks=3").go_on()
    inside = [pid for pid in job.pids() if pid != job.pid_of("rank2")]
    refusal = pytest.raises(RepriseError, match="rank 2 has ended or is outside the job")
    with refusal, gpus_on(node).suspended(lambda: inside, print, no_phase):
        pytest.fail("it was suspended")
    assert_unharmed(job)
