import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from reprise_agent.image.keys import RootKey
from reprise_proto.errors import Cause
from tests.storage.scene import refused


def test_racing_creators_get_one_private_key(tmp_path):
    path = tmp_path / "new/key"
    with ThreadPoolExecutor(8) as pool:
        ids = {key.id for key in pool.map(RootKey.create, [path] * 8)}
    assert ids == {RootKey.load(path).id}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "cause", "word"),
    [
        (lambda path: path.unlink(), Cause.FAILED_PRECONDITION, "missing"),
        (lambda path: path.chmod(0o640), Cause.PERMISSION_DENIED, "chmod 600"),
        (lambda path: path.write_bytes(b""), Cause.DATA_LOSS, "damaged"),
        (lambda path: path.write_bytes(b"\xff" * 64), Cause.DATA_LOSS, "damaged"),
        (lambda path: (path.unlink(), os.mkfifo(path)), Cause.FAILED_PRECONDITION, "regular"),
    ],
)
def test_a_bad_root_key(scene, spoil, cause, word):
    spoil(scene.key.path)
    with refused(cause, scene.key.path, word):
        RootKey.load(scene.key.path)


def test_a_wrong_key_is_not_damage(scene, tmp_path):
    other = RootKey.create(tmp_path / "other")
    with refused(Cause.UNAUTHENTICATED, scene.key.id, other.id, other.path):
        other.unwrap(scene.key.new_job_key(1, "job"), 1, "job", "file")


@pytest.mark.faults
def test_damage_anywhere_is_not_a_wrong_key(scene):
    good = scene.key.new_job_key(1, "job")
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            with refused(Cause.DATA_LOSS):
                scene.key.unwrap(bad, 1, "job", "file")


@pytest.mark.parametrize(("owner", "name"), [(2, "job"), (1, "other")])
def test_a_jobs_key_is_bound_to_its_owner_and_name(scene, owner, name):
    with refused(Cause.DATA_LOSS, "another job or user"):
        scene.key.unwrap(scene.key.new_job_key(1, "job"), owner, name, "file")
