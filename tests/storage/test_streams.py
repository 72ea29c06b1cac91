"""Bytes go in through pipes, files and memory, and come out the same."""

import fcntl
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_agent.criu.stream import feed
from reprise_agent.image import pump
from reprise_agent.image.packer import Method
from reprise_agent.store.protocol import LOAN
from reprise_proto.errors import Cause
from reprise_proto.v1.image_pb2 import Part, Phase
from tests.storage.scene import MIB, Scene, checkpoint, in_child, noise, piped, quick, refused

DATA = noise(10 * MIB)
sizes = st.builds(
    lambda edge, off: max(0, edge + off),
    st.sampled_from([0, 4096, 65536, MIB, 3 * MIB, 4 * MIB, 9 * MIB]),
    st.sampled_from([-1, 0, 1, 4096]),
)


@quick
@given(st.lists(st.tuples(st.sampled_from(["pipe", "file", "bytes"]), sizes), max_size=5))
def test_round_trip(streams):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
        scene, expected = Scene(Path(folder)), {}
        file.write(DATA)
        with scene.claim().new_checkpoint() as writer:
            for number, (way, size) in enumerate(streams):
                name = str(number)
                expected[name] = DATA[:size] if way == "file" else DATA[number:][:size]
                if way == "file":
                    writer.add_file(name, file.fileno(), size)
                elif way == "bytes":
                    writer.add_bytes(name, expected[name])
                else:
                    with piped(writer, name) as pipe:
                        pipe.write(expected[name])
            summary = writer.commit(Part(), "test")
        assert scene.contents(1) == expected
        total = sum(size for _, size in streams)
        assert summary.logical_bytes == writer.bytes_read == scene.reader(1).verify() == total
        assert summary.stored_bytes == sum(path.stat().st_size for path in scene.files("packs"))


def test_the_manifest_describes_the_checkpoint(scene):
    with scene.claim(node="n7").new_checkpoint() as writer:
        writer.add_bytes("a", b"abc")
        summary = writer.commit(Part(phases=[Phase(name="dump", seconds=2)]), "deadline")
    reader = scene.reader(1)
    manifest = reader.manifest
    assert (manifest.owner, manifest.job, manifest.sequence) == (scene.owner.uid, "job", 1)
    assert (reader.has("a"), reader.has("b"), reader.size("a")) == (True, False, 3)
    assert (summary.node, summary.reason) == ("n7", "deadline")
    assert [phase.name for phase in summary.phases] == ["dump", "flush"]
    assert list(scene.record().checkpoints) == [summary]


def test_hundreds_of_tiny_pipes_share_one_pack_and_leak_nothing(scene):
    claim = scene.claim()
    descriptors, threads = psutil.Process().num_fds(), set(threading.enumerate())
    with claim.new_checkpoint() as writer:
        for number in range(500):
            with piped(writer, str(number)) as pipe:
                pipe.write(DATA[:number])
        writer.commit(Part(), "test")
    assert psutil.Process().num_fds() <= descriptors
    assert set(threading.enumerate()) <= threads
    assert len(scene.files("packs")) == 1
    assert scene.contents(1) == {str(number): DATA[:number] for number in range(500)}


def test_more_large_pipes_at_once_than_there_are_buffers(scene):
    chance, expected = random.Random(1), {str(number): b"" for number in range(24)}
    with scene.claim().new_checkpoint() as writer:
        pipes = {name: piped(writer, name) for name in expected}
        for name in [*expected] * 3:
            piece = DATA[chance.randrange(MIB) :][: chance.randrange(70_000, 300_000)]
            pipes[name].write(piece)
            expected[name] += piece
        for pipe in pipes.values():
            pipe.close()
        writer.commit(Part(), "test")
    assert scene.contents(1) == expected


def test_packs_are_closed_when_full(scene):
    data = noise(30 * MIB)
    with scene.claim().new_checkpoint(Method(pack_size=9 * MIB, lanes=1)) as writer:
        writer.add_bytes("pages", data)
        writer.commit(Part(), "test")
    assert max(path.stat().st_size for path in scene.files("packs")) <= 9 * MIB
    assert scene.contents(1) == {"pages": data}


def test_stalled_streams_hold_up_no_other(scene):
    checkpoint(scene.claim(), a=DATA * 2, b=DATA)
    with scene.reader(1) as reader, ThreadPoolExecutor(4) as pool:
        stalled = [reader.read("a") for _ in range(12)]
        firsts = [next(stream) for stream in stalled]
        assert list(pool.map(reader.read_bytes, "bbbb")) == [DATA] * 4
        for first, stream in zip(firsts, stalled, strict=True):
            assert bytes(first) + b"".join(map(bytes, stream)) == DATA * 2


def test_a_chunk_that_is_kept_too_long_cannot_be_read(scene):
    checkpoint(scene.claim(), pages=DATA)
    with pytest.raises(ValueError, match="released"):
        bytes(list(scene.reader(1).read("pages"))[-1])


def test_memory_does_not_grow_with_the_image(scene):
    def status(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024

    def work():
        claim = scene.claim()
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS:")
        with claim.new_checkpoint() as writer:
            with piped(writer, "pages") as pipe:
                pipe.writelines(noise(MIB, n) for n in range(250))
            writer.commit(Part(), "test")
        assert scene.reader(1).verify() == 25 * len(DATA)
        assert status("VmHWM:") - before < 100 * MIB
        claim.finish(0)

    assert in_child(work) == 0


def test_leaving_without_a_commit_leaves_nothing(scene):
    with scene.claim().new_checkpoint() as writer:
        pipe = piped(writer, "pages")
        pipe.write(DATA)
    with pipe, pytest.raises(BrokenPipeError):
        pipe.write(b"more")
    assert writer.error is None
    assert scene.files("packs") == scene.sequences() == []


def test_streams_that_were_cut_off_cannot_be_committed(scene):
    with scene.claim().new_checkpoint() as writer, piped(writer, "pages") as pipe:
        pipe.write(b"half")
        writer.close_pipes()
        with refused(Cause.ABORTED):
            writer.commit(Part(), "test")


@pytest.mark.faults
def test_a_pipe_that_never_ends_times_out(scene, monkeypatch):
    monkeypatch.setattr(pump, "STALL_SECONDS", 0.05)
    with (
        scene.claim().new_checkpoint() as writer,
        piped(writer, "pages-1.img"),
        refused(Cause.DEADLINE_EXCEEDED, "pages-1.img"),
    ):
        writer.drain()


@pytest.mark.faults
def test_a_file_that_shrinks_fails_the_checkpoint(scene):
    with scene.claim().new_checkpoint() as writer, tempfile.TemporaryFile() as file:
        with refused(Cause.ABORTED, "carried", "shorter"):
            writer.add_file("carried", file.fileno(), 10)
        with refused(Cause.ABORTED, "carried"):
            writer.commit(Part(), "test")


def test_a_name_is_used_once(scene):
    read_end, write_end = os.pipe()
    with scene.claim().new_checkpoint() as writer, open(write_end, "wb", buffering=0) as pipe:
        writer.add_bytes("a", b"")
        with refused(Cause.INTERNAL, "two streams"):
            writer.add_stream("a", read_end)
        with pytest.raises(BrokenPipeError):
            pipe.write(b"x")


@pytest.mark.parametrize("changed_every", [None, 300_000, 3 * MIB])
def test_pages_that_are_lent_to_a_pipe_stay_as_they_are_until_it_is_read(scene, changed_every):
    """Changes scatter a stream over packs, and so make the reads short."""
    claim, data = scene.claim(), bytearray(noise(40 * MIB) + bytes(MIB) + noise(100_000))
    sequence = checkpoint(claim, **{"pages-1.img": data})
    if changed_every:
        for offset in range(0, len(data), changed_every):
            data[offset] ^= 1
        sequence = checkpoint(claim, **{"pages-1.img": data})
    out, pipe = os.pipe()
    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LOAN)

    def feed_all():
        with scene.reader(sequence) as reader, open(pipe, "wb"):
            for chunk in reader.read("pages-1.img"):
                feed(pipe, "pages-1.img", chunk)

    with ThreadPoolExecutor() as pool, open(out, "rb", buffering=0) as file:
        feeding, got = pool.submit(feed_all), bytearray()
        while piece := file.read(128 << 10):
            got += piece
            time.sleep(0.002)  # So that the pipe is always full.
        feeding.result()
    same = got == data
    assert same
