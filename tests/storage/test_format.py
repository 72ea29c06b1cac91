"""Each format stays readable, and what is newer is refused by name.

`format-N/` was written by the first code that had it. Never regenerate one: add a folder.
"""

import itertools
import shutil
import struct
from pathlib import Path

import pytest
import zstandard
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from reprise_agent.history import Catalog
from reprise_agent.image import folder as sealing
from reprise_agent.image.chunks import chunks_of
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.keys import RootKey
from reprise_agent.image.manifest import manifest_path
from reprise_agent.linux.credentials import User
from reprise_agent.store.location import open_store
from reprise_proto.errors import Cause
from reprise_proto.v1.image_pb2 import Manifest
from reprise_proto.v1.record_pb2 import JobRecord
from tests.storage.scene import JOB, checkpoint, refused

SAMPLE = Path(__file__).with_name("format-1")
SECRET = bytes(range(32))
STREAMS = {
    "empty": b"",
    "plain": blake3(b"plain").digest(100),
    "text": b"inventory " * 100,
    "tensor": struct.pack("<1024f", *(n * 7919 % 1009 / 1009 + 1 for n in range(1024))),
    "zeros": bytes(1 << 17),
}


@pytest.mark.parametrize("version", [1, 2])
def test_the_frozen_sample_opens_and_continues(tmp_path, version):
    shutil.copytree(SAMPLE.with_name(f"format-{version}"), tmp_path / "store")
    store = open_store(str(tmp_path / "store"), User.current())
    history = Catalog(store, RootKey([SECRET], Path("key")), 1000).open("a job")
    record = history.read(pytest.fail)
    assert (record.state, record.job, record.requeued) == (JobRecord.STOPPED, JOB, True)
    assert [(c.sequence, c.node, c.reason) for c in record.checkpoints] == [(1, "n1", "test")]
    assert checkpoint(history.claim(record, JOB, "n2", 30, True)) == 2
    with history.open_checkpoint(1) as reader:
        assert {name: reader.read_bytes(name) for name in reader.names()} == STREAMS


@pytest.mark.parametrize(("version", "encrypted"), [(1, 1), (2, 2)])
def test_the_manual_is_enough_to_read_the_sample(version, encrypted):
    def derive(secret, purpose):
        return blake3(secret, derive_key_context=f"reprise 1 {purpose}").digest()

    def keyed(data):
        return blake3(data, key=derive(secret, "hash")).digest(16)

    def from_planes(data):
        ends = list(itertools.accumulate(struct.unpack("<4I", data[:16]), initial=16))
        planes = [zstandard.decompress(data[a:b]) for a, b in itertools.pairwise(ends)]
        words = bytes(itertools.chain(*zip(*planes, strict=True)))
        halves = (half >> 1 | (half & 1) << 15 for (half,) in struct.iter_unpack("<H", words))
        return b"".join(struct.pack("<H", half) for half in halves)

    def read(name, tag, pack, offset, stored, length, codec, cipher):
        seen.add((codec, cipher))
        if codec == 1:
            return bytes(length)
        data = (job / "packs" / part.packs[pack].name).read_bytes()[offset : offset + stored]
        if cipher == 2:
            data = AESGCM(derive(secret, "chunks")).decrypt(tag[:12], data, name)
        else:
            aes = Cipher(algorithms.AES(derive(secret, "encryption")), modes.CTR(tag))
            data = aes.decryptor().update(data) if cipher else data
            assert keyed(data) == tag
        plain = {0: bytes, 2: zstandard.decompress, 3: from_planes}[codec](data)
        assert keyed(plain) == name
        return plain

    sample = SAMPLE.with_name(f"format-{version}")
    job, seen = sample / "1000/a%20job", set()
    key = (job / "key").read_bytes()
    bound = key[:40] + struct.pack("<I", 1000) + b"a job"
    secret = AESGCM(derive(SECRET, "wrapping")).decrypt(key[28:40], key[40:88], bound)
    path = "1000/a%20job/checkpoints/00000001.manifest"
    data = (sample / path).read_bytes()
    bound = path.encode() + b"\0" + data[:12]
    message = AESGCM(derive(secret, "sealing")).decrypt(data[12:24], data[24:], bound)
    part = Manifest.FromString(message).parts[0]
    for stream in part.streams:
        entries = struct.iter_unpack("<16s16sIIIIBB", stream.index)
        assert b"".join(itertools.starmap(read, entries)) == STREAMS[stream.name]
    assert seen == {(0, encrypted), (1, 0), (2, encrypted), (3, encrypted)}


def test_a_newer_format_is_refused_not_skipped(scene):
    scene.claim()
    job_folder(scene).put(manifest_path(1), Manifest(), sealing.FORMAT + 1)
    job_folder(scene).put("records/2", JobRecord(), sealing.FORMAT + 1)
    for read in (scene.record, lambda: scene.reader(1)):
        with refused(Cause.FAILED_PRECONDITION, "format 3", "Upgrade"):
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


def job_folder(scene):
    uid, wrapped = scene.owner.uid, (scene.folder() / "key").read_bytes()
    return JobFolder(scene.store, uid, "job", scene.key.unwrap(wrapped, uid, "job", "key"))
