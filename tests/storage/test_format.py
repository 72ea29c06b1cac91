"""Format 1 stays readable, and what is newer is refused by name.

`format-1/` was written by the first release. Never regenerate it: add a folder for a new format.
"""

import shutil
import struct
from pathlib import Path

import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from reprise_agent.history import Catalog
from reprise_agent.image import folder as sealing
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.keys import RootKey
from reprise_agent.image.manifest import chunks_of, manifest_path
from reprise_agent.linux.credentials import User
from reprise_agent.store.location import open_store
from reprise_proto.errors import Cause
from reprise_proto.v1.image_pb2 import Manifest
from reprise_proto.v1.record_pb2 import JobRecord
from tests.storage.scene import JOB, checkpoint, refused

SAMPLE = Path(__file__).with_name("format-1")
SECRET = bytes(range(32))
STREAMS = {"empty": b"", "inventory.img": b"inventory", "pages-1.img": bytes(range(256)) * 20}


def test_the_frozen_sample_opens_and_continues(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "store")
    store = open_store(str(tmp_path / "store"), User.current())
    history = Catalog(store, RootKey(SECRET, Path("key")), 1000).open("a job")
    record = history.read(pytest.fail)
    assert (record.state, record.job, record.requeued) == (JobRecord.STOPPED, JOB, True)
    assert [(c.sequence, c.node, c.reason) for c in record.checkpoints] == [(1, "n1", "test")]
    assert checkpoint(history.claim(record, JOB, "n2", 30, True)) == 2
    with history.open_checkpoint(1) as reader:
        assert {name: reader.read_bytes(name) for name in reader.names()} == STREAMS


def test_the_manual_is_enough_to_read_the_sample():
    def derive(secret, purpose):
        return blake3(secret, derive_key_context=f"reprise 1 {purpose}").digest()

    job = SAMPLE / "1000/a%20job"
    key = (job / "key").read_bytes()
    bound = key[:32] + struct.pack("<I", 1000) + b"a job"
    secret = AESGCM(derive(SECRET, "wrapping")).decrypt(key[20:32], key[32:80], bound)
    path = "1000/a%20job/checkpoints/00000001.manifest"
    data = (SAMPLE / path).read_bytes()
    sealed = path.encode() + b"\0" + data[:12] + data[44:]
    assert blake3(sealed, key=derive(secret, "mac")).digest() == data[12:44]
    part = Manifest.FromString(data[44:]).parts[0]
    digest, pack, offset, stored, *_ = struct.unpack("<32sIQIIBB12s", part.streams[-1].index)
    chunk = (job / "packs" / part.packs[pack].name).read_bytes()[offset : offset + stored]
    assert blake3(chunk, key=derive(secret, "hash")).digest() == digest
    assert chunk == STREAMS["pages-1.img"]


def test_a_newer_format_is_refused_not_skipped(scene, monkeypatch):
    scene.claim()
    with monkeypatch.context() as patch:
        patch.setattr(sealing, "FORMAT", 2)
        job_folder(scene).put(manifest_path(1), Manifest())
        job_folder(scene).put("records/2", JobRecord())
    for read in (scene.record, lambda: scene.reader(1)):
        with refused(Cause.FAILED_PRECONDITION, "format 2", "Upgrade"):
            read()


@pytest.mark.parametrize("field", ["codec", "cipher"])
def test_an_unknown_codec_or_cipher_is_refused_before_any_byte(scene, field):
    checkpoint(scene.claim())
    manifest = scene.reader(1).manifest
    stream = manifest.parts[0].streams[0]
    stream.index = next(chunks_of(stream.index))._replace(**{field: 9}).encode()
    job_folder(scene).put(manifest_path(1), manifest)
    with refused(Cause.FAILED_PRECONDITION, f"{field} 9", "Upgrade"):
        scene.reader(1)


def test_a_pack_lives_as_long_as_any_checkpoint_uses_it(scene):
    claim = scene.claim()
    for data in (b"shared", b"b", b"c"):
        checkpoint(claim, pages=data)
    job_folder(scene).put(manifest_path(3), scene.reader(1).manifest)
    claim.collect()
    assert scene.contents(3) == {"pages": b"shared"}


def job_folder(scene):
    uid, wrapped = scene.owner.uid, (scene.folder() / "key").read_bytes()
    return JobFolder(scene.store, uid, "job", scene.key.unwrap(wrapped, uid, "job", "key"))
