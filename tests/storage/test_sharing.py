"""A checkpoint writes only what the store lacks."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_agent.image.chunks import LARGEST_CHUNK
from reprise_agent.image.cutting import PAGE, Cutter
from reprise_agent.image.packer import Method
from reprise_proto.errors import Cause
from reprise_proto.v1.image_pb2 import Part
from tests.storage.scene import MIB, Altered, Scene, checkpoint, flip, noise, piped, quick, refused

DATA = noise(24 * MIB)
NEARLY_ZERO = bytes(PAGE - 1) + b"\1"
pages = st.lists(
    st.builds(
        lambda kind, count: DATA[: count * PAGE] if kind is None else kind * count,
        st.sampled_from([None, bytes(PAGE), NEARLY_ZERO, b"\xff" * PAGE, b"odd"]),
        st.sampled_from([1, 3, 4, 17, 255, 257, 600]),
    ),
    max_size=4,
).map(b"".join)


def written(scene):
    """By the newest checkpoint, as the store's own files tell."""
    newest = scene.record().checkpoints[0]
    size = sum(p.stat().st_size for p in scene.files("packs") if int(p.name[:8]) == newest.sequence)
    assert newest.written_bytes == size
    return size


def through_a_pipe(claim, data):
    with claim.new_checkpoint() as writer:
        with piped(writer, "pages") as pipe:
            pipe.write(data)
        return writer.commit(Part(), "test").sequence


@quick
@given(pages)
def test_cuts_cover_the_data_and_only_zeros_are_called_zeros(data):
    cuts = Cutter(b"key").cut(memoryview(bytearray(data)), ends=True)
    assert all(0 < cut.length <= LARGEST_CHUNK for cut in cuts)
    pieces = [bytes(length) if zeros else data[at : at + length] for at, length, zeros in cuts]
    assert b"".join(pieces) == data


@quick
@given(pages, pages, st.booleans())
def test_any_two_images_round_trip(one, other, encrypt):
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(Path(folder))
        claim = scene.claim(encrypt=encrypt)
        through_a_pipe(claim, one)
        through_a_pipe(claim, other + one)
        assert [scene.contents(n)["pages"] for n in (1, 2)] == [one, other + one]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: noise(3 * PAGE, 1) + data,
        lambda data: data[: 5 * MIB] + data[5 * MIB + 7 * PAGE :],
        lambda data: data[9 * MIB + PAGE :] + data[: 9 * MIB + PAGE],
        lambda data: data[: 7 * MIB] + b"x" + data[7 * MIB + 1 :],
    ],
    ids=["inserted", "removed", "moved", "changed"],
)
def test_a_later_run_writes_only_around_a_change(scene, change):
    through_a_pipe(scene.claim(), DATA)
    through_a_pipe(scene.claim(node="n2"), change(DATA))
    assert 0 < written(scene) < len(DATA) / 4
    assert scene.contents(2) == {"pages": change(DATA)}


def test_zeros_and_repeats_cost_nothing(scene):
    streams = {"a": bytes(9 * MIB) + DATA[:MIB] + bytes(MIB), "b": DATA[:MIB]}
    checkpoint(scene.claim(), **streams)
    assert written(scene) <= MIB + 2 * PAGE
    assert scene.contents(1) == streams


def test_a_pack_lives_as_long_as_any_checkpoint_uses_it(scene):
    claim = scene.claim()
    for _ in range(4):
        checkpoint(claim, pages=DATA[:MIB])
        claim.collect()
    assert (scene.sequences(), written(scene)) == ([4, 3], 0)
    assert scene.contents(4) == {"pages": DATA[:MIB]}


@pytest.mark.parametrize(
    ("stopping", "dead", "stays"), [(False, 900, False), (True, 900, True), (True, 9000, False)]
)
def test_a_mostly_dead_pack_is_left_to_expire_later_if_time_is_short(scene, stopping, dead, stays):
    claim = scene.claim()
    checkpoint(claim, kept=DATA[:100], dead=DATA[100:dead])
    (first,) = scene.files("packs")
    for _ in range(3):
        with claim.new_checkpoint(Method(stopping=lambda: stopping)) as writer:
            writer.add_bytes("kept", DATA[:100])
            writer.commit(Part(), "test")
        claim.collect()
    assert first.exists() == stays
    assert scene.contents(4) == {"kept": DATA[:100]}


@pytest.mark.faults
@pytest.mark.parametrize("harm", [lambda path: flip(path, 0), os.unlink])
def test_known_damage_is_not_shared(scene, harm):
    claim = scene.claim()
    checkpoint(claim, pages=DATA[:MIB])
    harm(scene.files("packs")[0])
    with refused(Cause.DATA_LOSS):
        scene.contents(1)
    claim.collect()
    checkpoint(claim, pages=DATA[:MIB])
    assert scene.contents(2) == {"pages": DATA[:MIB]}
    known = scene.catalog.open("job").known_damage(scene.record().checkpoints)
    assert [error.what[:17] for error in known] == ["checkpoint 1 uses"] * (harm is not os.unlink)
    checkpoint(claim, pages=DATA[:MIB])
    claim.collect()
    assert len(scene.files("packs")) == 1


def test_turning_encryption_on_shares_no_plain_chunk_and_lasts(scene):
    checkpoint(scene.claim(encrypt=False), pages=DATA[:100])
    checkpoint(scene.claim(encrypt=True), pages=DATA[:100])
    claim = scene.claim()
    checkpoint(claim, pages=DATA[:100], more=DATA[100:200])
    claim.collect()
    stored = b"".join(path.read_bytes() for path in scene.root.rglob("*") if path.is_file())
    assert not any(secret in stored for secret in (DATA[:100], DATA[100:200], b"python"))
    assert scene.contents(3) == {"pages": DATA[:100], "more": DATA[100:200]}


def test_a_stream_is_reused_without_its_bytes(scene):
    claim, data = scene.claim(encrypt=False), DATA[:MIB] + bytes(MIB)
    with claim.new_checkpoint() as writer:
        assert (writer.previous, writer.reuse("new", "old")) == (None, False)
    checkpoint(claim, old=data, empty=b"")
    with claim.new_checkpoint() as writer:
        assert [stream.name for stream in writer.previous.streams] == ["old", "empty"]
        assert [writer.reuse(f"new {n}", n) for n in ("old", "empty", "no")] == [True, True, False]
        writer.commit(Part(), "test")
    assert (written(scene), scene.contents(3)) == (0, {"new old": data, "new empty": b""})
    with scene.claim(encrypt=True).new_checkpoint() as writer:
        assert not writer.reuse("again", "new old")


def test_thousands_of_small_streams_take_few_requests(tmp_path):
    def get(store, key, *rest):
        asked.append(key)
        return store.get(key, *rest)

    asked, streams = [], {str(n): DATA[n : n + 300] for n in range(10_000)}
    scene = Scene(tmp_path, wrap=lambda store: Altered(store, get=get))
    checkpoint(scene.claim(), **streams)
    assert scene.contents(1) == streams
    assert len(scene.files("packs")) == 1
    assert sum("/packs/" in key for key in asked) < 10


def test_an_adopted_checkpoint_outlives_its_source(scene):
    streams = {"pages": DATA[: 9 * MIB + 5] + bytes(MIB), "small": b"x", "empty": b""}
    source = scene.claim("warm")
    checkpoint(source, **streams)
    with scene.reader(1, "warm") as reader:
        summary = scene.claim().adopt(reader)
    source.finish(0)
    scene.catalog.remove("warm")
    assert list(scene.record().checkpoints) == [summary]
    assert scene.contents(1) == streams
