"""A store that cannot keep up: chunks are compressed for it, and spooled for the job's sake."""

import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_agent.image import coding
from reprise_agent.image.chunks import GCM_TAG, Cipher, Codec
from reprise_agent.image.coding import Decoder, Encoder, name_of
from reprise_agent.image.keys import JobKeys
from reprise_agent.image.outbox import Outbox
from reprise_agent.image.packer import Method
from reprise_agent.image.spool import Spool
from reprise_agent.store.background import Background
from reprise_proto.v1.image_pb2 import Part
from testbed import wait_until
from tests.storage.scene import MIB, Altered, Scene, checkpoint, floats, noise, piped, quick

KEYS = JobKeys.derive(bytes(32))
TENSOR = floats(1 << 18)
BFLOAT16 = memoryview(TENSOR).cast("H")[1::2].tobytes()
TEXT = b"".join(b"line %d\n" % number for number in range(20_000))
IMAGE = noise(128 * MIB)


def encoded(data, delay, cipher=Cipher.NONE):
    buffer, plain = memoryview(bytearray(len(data) + GCM_TAG)), memoryview(bytearray(data))
    (chunk,) = Encoder(KEYS, cipher, lambda: delay).encode([(name_of(data, KEYS), plain)], buffer)
    return chunk, buffer[: chunk.stored_length]


def decoded(chunk, stored):
    return Decoder(KEYS).decode(chunk, stored, memoryview(bytearray(chunk.length)))


@pytest.mark.parametrize(
    ("data", "codec", "ratio"),
    [
        (TENSOR, Codec.PLANES, 0.85),
        (BFLOAT16, Codec.PLANES, 0.7),
        (TEXT, Codec.ZSTD, 0.3),
        (IMAGE[:MIB], Codec.PLAIN, 1),
    ],
    ids=["float32", "bfloat16", "text", "noise"],
)
def test_the_codec_suits_the_data_and_is_used_only_while_the_store_is_behind(data, codec, ratio):
    chunk, stored = encoded(data, delay=1)
    assert (chunk.codec, decoded(chunk, stored)) == (codec, data)
    assert chunk.stored_length <= ratio * len(data)
    assert encoded(data, delay=0)[0].codec == Codec.PLAIN


@quick
@given(
    st.sampled_from([TENSOR, TEXT, IMAGE[:MIB]]), st.integers(1, 70_000), st.sampled_from(Cipher)
)
def test_any_length_round_trips(data, length, cipher):
    assert decoded(*encoded(data[:length], 1, cipher)) == data[:length]


@pytest.mark.faults
@pytest.mark.parametrize("cipher", Cipher)
def test_altered_bytes_never_reach_the_decompressor(monkeypatch, cipher):
    monkeypatch.delattr(coding, "Decompressor")
    chunk, stored = encoded(TENSOR, 1, cipher)
    stored[5] ^= 1
    assert decoded(chunk, stored) is None


def test_no_nonce_is_used_twice_and_a_chunk_opens_under_its_own_id_alone():
    plain, buffer = memoryview(bytearray(TEXT)), memoryview(bytearray(2 * len(TEXT)))
    encoders = [Encoder(KEYS, Cipher.AES_GCM, lambda delay=delay: delay) for delay in (0, 0, 1)]
    chunks = [each.encode([(name_of(TEXT, KEYS), plain)], buffer)[0] for each in encoders * 3]
    assert len({chunk.tag[:12] for chunk in chunks}) == 9
    last, stored = chunks[-1], buffer[: chunks[-1].stored_length]
    assert (decoded(last, stored), decoded(last._replace(id=bytes(16)), stored)) == (TEXT, None)


def test_a_buffer_of_tiny_chunks_has_room_for_their_tags(scene):
    streams = {f"s{n}": noise(4000, n) for n in range(1100)}
    checkpoint(scene.claim(encrypt=True), **streams)
    with scene.reader(1) as reader:
        assert {name: reader.read_bytes(name) for name in streams} == streams


def test_compressed_chunks_among_plain_ones_are_read_back(scene, monkeypatch):
    monkeypatch.setattr(Outbox, "delay", lambda _: 60)
    data = b"".join(floats(MIB, n) + noise(MIB, n) + bytes(MIB) + TEXT for n in range(3))
    checkpoint(scene.claim(encrypt=True), pages=data, small=TEXT[:999])
    assert scene.record().checkpoints[0].written_bytes < 5.9 * MIB
    assert scene.contents(1) == {"pages": data, "small": TEXT[:999]}


class Stuck:
    """A checkpoint to a store that takes no pack until it is `opened`."""

    def __init__(self, folder, spool_folder, limit, stopping=lambda: False, image=IMAGE):
        self.opened, self.reports = threading.Event(), []
        self._image = image
        self.scene = Scene(folder, wrap=lambda store: Altered(store, put=self._put))
        self.spool, self._spool_folder = Spool(spool_folder, limit), spool_folder
        method = Method(spool=self.spool, stopping=stopping, encoders=2)
        self.writer = self.scene.claim(encrypt=True).new_checkpoint(method)
        self.frozen = Background(self._dump)

    def spooled(self):
        for fd in os.listdir("/proc/self/fd"):
            path = f"/proc/self/fd/{fd}"
            if os.path.realpath(path).startswith(f"{self._spool_folder}/#"):
                with open(path, "rb") as file:
                    return file.read()
        return b""

    def finish(self):
        self.opened.set()
        self.frozen.result()
        with self.writer:
            self.writer.commit(Part(), "test", self.reports.append)
            spooled = self.spooled()
        assert self.scene.contents(1) == {"pages": self._image}
        assert not self.spooled()
        return spooled

    def _dump(self):
        with piped(self.writer, "pages") as pipe:
            pipe.write(self._image)
        self.writer.drain()

    def _put(self, store, key, buffers):
        if "/packs/" in key:
            self.opened.wait()
        store.put(key, buffers)


def test_the_job_is_free_before_the_store_has_taken_a_byte(tmp_path):
    stuck = Stuck(tmp_path, tmp_path, 1 << 30)
    assert stuck.frozen.wait(120)
    assert stuck.writer.bytes_done < len(IMAGE) - 36 * MIB
    spooled = stuck.finish()
    assert stuck.reports[0] < stuck.reports[-1] == len(IMAGE)
    assert len(spooled) > 40 * MIB
    assert spooled[:64] not in IMAGE


def test_an_image_that_fits_the_buffers_shows_its_progress_too(tmp_path):
    stuck = Stuck(tmp_path, tmp_path, 0, image=IMAGE[: 10 * MIB])
    Background(lambda: (wait_until(lambda: stuck.reports), stuck.opened.set()))
    stuck.frozen.result()
    with stuck.writer:
        stuck.writer.commit(Part(), "test", stuck.reports.append)
    assert stuck.reports[0] < stuck.reports[-1] == 10 * MIB


def test_spooled_blocks_are_compressed_on_their_way_back(tmp_path, monkeypatch):
    image = b"".join(b"%8d" % number * 512 for number in range(64_000))
    monkeypatch.setattr(Outbox, "delay", lambda _: 60)
    stuck = Stuck(tmp_path, tmp_path, 1 << 30, image=image)
    assert stuck.frozen.wait(120)
    spooled = len(stuck.finish())
    assert stuck.scene.record().checkpoints[0].written_bytes < spooled


def test_a_full_spool_lengthens_the_freeze(tmp_path):
    stuck = Stuck(tmp_path, tmp_path, 16 * MIB)
    wait_until(lambda: not stuck.spool.has_room)
    assert not stuck.frozen.wait(0)
    assert 0 < len(stuck.finish()) <= 16 * MIB


def test_a_spool_that_cannot_be_written_loses_nothing(tmp_path):
    stuck = Stuck(tmp_path, tmp_path / "absent", 1 << 30)
    wait_until(lambda: not stuck.spool.has_room)
    stuck.finish()


def test_a_stop_is_not_spooled(tmp_path):
    stuck = Stuck(tmp_path, tmp_path, 1 << 30, stopping=lambda: True)
    assert not stuck.frozen.wait(0.5)
    assert not stuck.finish()


def test_a_checkpoint_that_becomes_a_stop_keeps_what_it_has_spooled(tmp_path):
    kept = threading.Event()
    stuck = Stuck(tmp_path, tmp_path, 1 << 30, stopping=kept.is_set)
    wait_until(stuck.spooled)
    kept.set()
    assert stuck.finish()
