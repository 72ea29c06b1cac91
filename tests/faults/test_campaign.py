"""A seeded sample of `make faults`, and proof that its checks can fail."""

import contextlib
import random
from collections import Counter

import pytest

from tests import desk
from tests.faults import rig as rigs
from tests.faults import runs
from tests.faults.campaign import held
from tests.faults.faults import RIVAL
from tests.faults.rig import Rig
from tests.faults.runs import Case, carry_out, rehearse
from tests.faults.watcher import Watcher

pytestmark = [pytest.mark.faults, pytest.mark.xdist_group("campaign")]

SEED = 1
POWER, WORKER, BOTH = "cut the power", "kill the worker", "kill the agent and the worker"
AFTER_A_STOP = "restore after a stop"

FLAWS = {
    "unsynced_packs": (("retention", "agent: collect garbage #1", POWER), "damaged"),
    "unsynced_files": (("retention", "agent: collect garbage #1", POWER), "have changed"),
    "unsynced_results": (("finish", "agent: collect garbage #1", POWER), "output differs"),
    "no_rollback": (("checkpoint", "worker: begin dump #1", "kill the shim"), "differs"),
    "unnoticed_thaw": (("stop", "worker: note outcome #1", "kill CRIU"), "differs"),
    "forgotten_run": ((AFTER_A_STOP, "worker: CRIU is released #1", WORKER), "differs"),
    "no_second_try": (("restore", "worker: CRIU holds the job #1", "kill CRIU"), "fell back"),
    "no_thaw": (("GPU checkpoint", "worker: CUDA: after checkpoint #1", WORKER), "for 'stage"),
    "unchecked_claim": (("checkpoint", "worker: store: write a record #1", RIVAL), "has committed"),
    "forgotten_keeper": (("restore", "worker: note outcome #1", BOTH), "copies run|differs"),
    "unswept_packs": (("checkpoint", "worker: store: sync a pack #1", WORKER), "garbage"),
    "unswept_drafts": (("restore", "worker: wrote a file's draft #1", WORKER), "user's files"),
    "lasting_scratch": (("checkpoint", "worker: CRIU holds the job #1", WORKER), "come to rest"),
}
"""For each of `flaws`, a case that meets it, and the complaint."""

QUICK = ("unsynced_files", "unnoticed_thaw", "forgotten_run", "forgotten_keeper", "unswept_drafts")
QUICK_FLAWS = ("unsynced_packs", "no_thaw")
ONCE_FAILED = [
    *(FLAWS[flaw][0] for flaw in ("no_second_try", "lasting_scratch", "unsynced_results")),
    ("checkpoint", "worker: begin capture #1", "kill the shim, then cut the power"),
    ("checkpoint", "worker: begin dump #1", "kill the shim"),
    ("restore", "worker: CRIU holds the job #1", "kill the job"),
    ("restore", "worker: patch large #1", WORKER),
    ("restore", "worker: wrote to the undo folder #1", POWER),
    ("restore", "worker: the stretch has begun #1", "kill CRIU"),
    ("retention", "agent: garbage is collected #1", "kill the shim"),
    ("finish", "agent: note run #1", POWER),
    ("restore", "worker: note outcome #1", "kill the shim"),
    ("checkpoint", "CRIU: ptrace #1", "kill CRIU"),
    ("checkpoint", "CRIU: ptrace #189", WORKER),
    ("restore", "CRIU: ptrace #21", "kill the job"),
    ("stop", "agent: store: write a record #1", "cut the store off"),
    ("finish", "agent: store: delete a manifest #1", POWER),
]


@pytest.fixture(scope="module")
def rig(kit):
    with Rig(kit) as rig:
        yield rig


@pytest.mark.parametrize("operation", ["checkpoint", "restore"])
def test_a_seeded_sample(rig, operation):
    cases = sorted(rehearse(rig, operation))
    assert len(cases) > 100
    sample = random.Random(SEED).sample(cases, 3)
    struck = [carry_out(rig, case) for case in sample]
    assert any(struck), sample


@pytest.mark.parametrize(
    "case",
    [*(FLAWS[flaw][0] for flaw in QUICK), ("restore", "CRIU: ptrace #7", "kill the job")]
    + [pytest.param(case, marks=pytest.mark.slow) for case in ONCE_FAILED],
    ids=", ".join,
)
def test_a_case_that_once_failed(rig, case):
    assert carry_out(rig, Case(*case))


def test_a_trial_dump_is_not_taken_for_the_operation(rig):
    """The agent begins one by the clock, and so at any moment of a case."""
    rig.new_job()
    with contextlib.closing(Watcher(rig.host, lambda *_: None)) as watcher:
        rig.host.run([desk.REPRISE, "doctor", rig.name], user="alice")
        assert [step for step in watcher.steps if step.startswith("worker")] == []
        rig.checkpoint()
        assert "worker: begin dump #1" in watcher.steps


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ({"passed": 100, "missed": 1}, True),
        ({"passed": 100, "failed": 1}, False),
        ({"passed": 100, "missed": 20}, False),
        ({"missed": 100}, False),
        ({"planned": 100}, False),
    ],
)
def test_a_campaign_holds_only_if_its_faults_strike(counts, verdict):
    assert held(Counter(counts)) == verdict


@pytest.mark.parametrize(
    "flaw",
    [pytest.param(flaw, marks=[] if flaw in QUICK_FLAWS else pytest.mark.slow) for flaw in FLAWS],
)
def test_a_planted_flaw_is_caught(kit, monkeypatch, flaw):
    case, complaint = FLAWS[flaw]
    with Rig(kit, flaw) as rig:
        rig.new_job(gpu=case[0].startswith("GPU"))
        for module in (desk, rigs, runs):
            monkeypatch.setattr(module, "PATIENCE", 40)
        with pytest.raises((AssertionError, TimeoutError), match=complaint):
            _carry_out_and_return(rig, Case(*case))


def _carry_out_and_return(rig, case):
    """A host's /tmp is checked only while the job is there."""
    carry_out(rig, case)
    rig.shim.evict()
    rig.await_rest()
    rig.restore()
    rig.tidy()
