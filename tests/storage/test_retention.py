"""What is kept, what is collected, and the catalog of it all."""

import time
from unittest.mock import Mock

import pytest

from reprise_agent.history import catalog
from reprise_proto.errors import Cause
from reprise_proto.v1.image_pb2 import Part
from tests.storage.scene import MIB, Altered, Scene, checkpoint, noise, refused


def test_the_last_two_checkpoints_are_kept(scene):
    claim = scene.claim()
    for number in range(1, 6):
        checkpoint(claim, pages=bytes([number]))
        claim.collect()
    assert scene.sequences() == [5, 4]
    assert scene.contents(4) == {"pages": b"\4"}
    assert [len(scene.files(p)) for p in ("packs", "checkpoints", "records")] == [2, 2, 4]


def test_collection_spares_a_checkpoint_that_is_being_written(scene):
    claim, data = scene.claim(), noise(96 * MIB)
    with claim.new_checkpoint() as writer:
        writer.add_bytes("pages", data)
        assert scene.files("packs")
        claim.collect()
        writer.commit(Part(), "test")
    assert scene.contents(1) == {"pages": data}


@pytest.mark.parametrize(("status", "left"), [(0, 0), (1, 1), (137, 1)])
def test_only_success_drops_images(scene, status, left):
    claim = scene.claim()
    checkpoint(claim)
    claim.finish(status)
    assert len(scene.sequences()) == len(scene.files("packs")) == left


def test_a_fresh_run_drops_checkpoints_and_reuses_no_sequence(scene):
    checkpoint(scene.claim())
    fresh = scene.claim(keep=False)
    assert scene.sequences() == scene.files("packs") == scene.files("checkpoints") == []
    assert (scene.record().runs, checkpoint(fresh)) == (1, 2)


def test_any_name_is_one_folder(scene):
    names = sorted([".", "..", "../up", "a/b", "a%2Fb", 'it\'s "x"', "é" * 40, "key"])
    for name in names:
        scene.claim(name).release(stopped=False)
    (scene.folder().parent / "not ours").mkdir()
    assert scene.catalog.names() == names
    for name in names:
        assert scene.record(name).name == name
        scene.catalog.remove(name)
    assert [path.name for path in scene.folder().parent.iterdir()] == ["not ours"]


@pytest.mark.parametrize("name", ["", "x" * 256, "a\0", "a\udcff"])
def test_impossible_names(scene, name):
    with refused(Cause.INVALID_ARGUMENT, "--name"):
        scene.catalog.open(name)


def test_removing_what_is_not_there(scene):
    with refused(Cause.NOT_FOUND, '"job"', scene.root):
        scene.catalog.remove("job")


def test_the_number_kept_is_inherited_by_a_run_that_continues(scene):
    scene.claim(keep_last=1)
    claim = scene.claim()
    assert [checkpoint(claim), checkpoint(claim), scene.sequences()] == [1, 2, [2]]


@pytest.mark.parametrize(
    ("end", "policy", "days", "expires"),
    [
        (lambda claim: claim.finish(1), {}, 31, True),
        (lambda claim: claim.finish(1), {}, 29, False),
        (lambda claim: claim.finish(1), {"pin": True}, 31, False),
        (lambda claim: claim.release(stopped=False), {"expire_seconds": 3600}, 1, True),
        (lambda claim: claim.release(stopped=True), {}, 999, False),
        (lambda claim: None, {}, 31, True),
        (lambda claim: None, {"expire_seconds": 1}, 0.001, False),
    ],
)
def test_expiry(scene, monkeypatch, end, policy, days, expires):
    claim = scene.claim(**policy)
    checkpoint(claim)
    end(claim)
    later = time.time() + days * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert scene.catalog.expire(spared="job") == []
    assert scene.catalog.expire(spared="other") == ["job"] * expires
    assert (scene.record().expired, bool(scene.files("packs"))) == (expires, not expires)


def test_a_copy_that_claims_during_expiry_keeps_its_checkpoints(scene, tmp_path):
    def create(store, key, data):
        scene.claim()
        return store.create(key, data)

    claim = scene.claim(expire_seconds=1e-9)
    checkpoint(claim, pages=b"kept")
    claim.release(stopped=False)
    assert Scene(tmp_path, wrap=lambda s: Altered(s, create=create)).catalog.expire("") == []
    assert scene.contents(*scene.sequences()) == {"pages": b"kept"}


def test_many_jobs_are_searched_for_expiry_once_a_day(scene, monkeypatch):
    def fail(name):
        claim = scene.claim(name, expire_seconds=1e-9)
        checkpoint(claim)
        claim.finish(1)

    clock = Mock(time=lambda: 1e9)
    monkeypatch.setattr(catalog, "time", clock)
    for number in range(17):
        fail(str(number))
    assert len(scene.catalog.expire("")) == 17
    fail("late")
    assert scene.catalog.expire("") == []
    clock.time = lambda: 1e9 + 86400
    assert scene.catalog.expire("") == ["late"]
    assert len(list(scene.folder().parent.glob(".*"))) == 1
