"""Asking for a checkpoint from another node."""

import pytest

from reprise_proto.errors import Cause, RepriseError
from tests.storage.scene import checkpoint, refused


@pytest.fixture
def claim(scene):
    return scene.claim()


@pytest.fixture
def history(scene, claim):
    return scene.catalog.open("job")


def test_a_request_is_delivered_once_and_answered(scene, claim, history):
    request = history.request_checkpoint(stop=True)
    assert claim.beat() == [(request, True)]
    assert claim.beat() == []
    assert history.request_outcome(request) is None
    claim.answer(request, 7)
    assert history.request_outcome(request) == 7
    assert history.held(claim.id).beat() == []
    history.withdraw(request)
    assert scene.files("requests") == []


def test_an_error_travels_whole(claim, history):
    request = history.request_checkpoint(stop=False)
    assert claim.beat() == [(request, False)]
    claim.answer(request, RepriseError("no \udcff", "cure", Cause.RESOURCE_EXHAUSTED))
    assert history.request_outcome(request).args == ("no ?", "cure", Cause.RESOURCE_EXHAUSTED)


def test_a_stop_is_its_own_answer(claim, history):
    request = history.request_checkpoint(stop=True)
    sequence = checkpoint(claim)
    claim.release(stopped=True)
    assert history.request_outcome(request) == sequence


def test_a_request_does_not_outlive_its_run(scene, claim, history):
    request = history.request_checkpoint(stop=True)
    claim.release(stopped=False)
    assert "ended before" in history.request_outcome(request).what
    with refused(Cause.FAILED_PRECONDITION, "not running"):
        history.request_checkpoint(stop=True)
    assert scene.claim().beat() == scene.files("requests") == []


@pytest.mark.faults
def test_a_damaged_request_is_ignored(scene, claim, history):
    history.request_checkpoint(stop=True)
    scene.files("requests")[0].write_bytes(b"stop")
    assert claim.beat() == []
