"""Stores that were damaged on purpose."""

import os
import shutil

import pytest

from reprise_agent.history import Catalog
from reprise_agent.image.keys import RootKey
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.record_pb2 import JobRecord
from tests.storage.scene import MIB, checkpoint, flip, noise, refused

pytestmark = pytest.mark.faults

HARMS = {
    "first bit": lambda path: flip(path, 0),
    "version bit": lambda path: flip(path, 8),
    "middle bit": lambda path: flip(path, path.stat().st_size // 2),
    "last bit": lambda path: flip(path, -1),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "huge": lambda path: os.truncate(path, 1 << 40),
    "fifo": lambda path: (path.unlink(), os.mkfifo(path)),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture(params=HARMS)
def harm(request):
    return HARMS[request.param]


def newest_record(scene):
    return max(scene.files("records"), key=lambda path: int(path.name))


@pytest.mark.parametrize("place", ["packs", "checkpoints"])
def test_verify_names_the_file_and_the_older_checkpoint_survives(scene, harm, place):
    claim = scene.claim()
    checkpoint(claim, pages=b"older")
    checkpoint(claim, pages=noise(10_000))
    path = scene.files(place)[-1]
    harm(path)
    with refused(Cause.DATA_LOSS, path):
        scene.reader(2).verify()
    claim.collect()
    assert scene.contents(1) == {"pages": b"older"}
    assert place == "packs" or len(scene.files("packs")) == 2


def test_no_altered_byte_is_yielded(scene):
    data, seen = noise(12 * MIB), bytearray()
    checkpoint(scene.claim(), pages=data)
    flip(scene.files("packs")[-1], -1)
    with refused(Cause.DATA_LOSS, "altered"):
        for view in scene.reader(1).read("pages"):
            seen += view
    assert data.startswith(seen)


def test_a_job_without_its_key_is_refused_and_can_be_removed(scene, harm):
    claim = scene.claim()
    checkpoint(claim)
    claim.release(stopped=True)
    harm(scene.folder() / "key")
    with refused(Cause.DATA_LOSS, scene.folder() / "key"):
        scene.catalog.open_or_create("job")
    scene.catalog.remove("job")
    assert not scene.folder().exists()


def test_a_job_under_another_root_key_can_be_removed(scene, tmp_path):
    scene.claim(heartbeat=0.01)
    catalog = Catalog(scene.store, RootKey.create(tmp_path / "other"), scene.owner.uid)
    with refused(Cause.UNAUTHENTICATED, "another key"):
        catalog.open_or_create("job")
    catalog.remove("job")
    assert catalog.names() == []


def test_losing_the_only_commit_does_not_lose_its_checkpoint(scene, harm):
    checkpoint(scene.claim(), pages=b"only")
    path = newest_record(scene)
    harm(path)
    assert scene.sequences() == [1]
    assert not os.path.lexists(path) or str(path) in scene.said[0]
    assert checkpoint(scene.claim()) == 2
    assert scene.contents(1) == {"pages": b"only"}


def test_losing_the_only_commit_and_its_manifest_does_not_look_new(scene):
    checkpoint(scene.claim())
    flip(newest_record(scene), -1)
    flip(scene.files("checkpoints")[0], -1)
    assert scene.sequences() == [1]


def test_losing_every_record_is_a_refusal(scene, harm):
    checkpoint(scene.claim(heartbeat=0.01))
    for path in scene.files("records"):
        harm(path)
    with refused(Cause.DATA_LOSS, "records", "reprise rm"):
        scene.claim()
    scene.catalog.remove("job")


def test_a_running_copy_mends_its_own_record(scene):
    scene.claim().release(stopped=True)
    claim = scene.claim()
    flip(newest_record(scene), -1)
    claim.beat()
    assert (scene.record().state, scene.said) == (JobRecord.RUNNING, [])


def test_a_damaged_heartbeat_is_silence(scene, harm):
    scene.claim(heartbeat=0.01)
    harm(scene.folder() / "heartbeat")
    history = scene.catalog.open("job")
    history.is_live(scene.record())
    assert history.wait_until_free(scene.said.append) == scene.record()
    scene.claim().beat()


@pytest.mark.parametrize("place", ["packs", "checkpoints"])
def test_files_swapped_between_sequences(scene, place):
    claim = scene.claim()
    checkpoint(claim, pages=b"one")
    checkpoint(claim, pages=b"two")
    older, newer = scene.files(place)
    shutil.copy(older, newer)
    with refused(Cause.DATA_LOSS, newer):
        scene.contents(2)


def test_a_manifest_of_another_job(scene):
    for name in ("job", "other"):
        checkpoint(scene.claim(name))
    shutil.copy(scene.files("checkpoints", "other")[0], scene.files("checkpoints")[0])
    with refused(Cause.DATA_LOSS, "belongs elsewhere"):
        scene.reader(1)


@pytest.mark.parametrize(("other_user", "name"), [(0, "copy"), (1, "job")])
def test_a_whole_job_copied_to_another_name_or_user(scene, other_user, name):
    checkpoint(scene.claim())
    uid = scene.owner.uid + other_user
    shutil.copytree(scene.folder(), scene.root / str(uid) / name)
    with pytest.raises(RepriseError, match="another job or user"):
        Catalog(scene.store, scene.key, uid).open(name)


def test_an_old_record_under_a_new_number(scene):
    checkpoint(scene.claim())
    shutil.copy(scene.folder() / "records/1", scene.folder() / "records/9")
    assert scene.sequences() == [1]
    assert "records/9" in scene.said[0]
