"""Writers that are killed, and stores that fill up, fail or hang."""

import ctypes
import itertools
import os
import signal
import subprocess
import threading
from contextlib import suppress
from unittest.mock import Mock

import pytest

from reprise_agent.store import watched
from reprise_agent.store.background import Background
from reprise_agent.store.watched import Watched
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part
from tests.storage.scene import (
    MIB,
    Altered,
    Scene,
    checkpoint,
    in_child,
    needs_root,
    noise,
    piped,
    refused,
)

pytestmark = pytest.mark.faults

CLONE_NEWNS = 0x20000


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_step(step):
    """Have this process killed just before its nth change to the file system."""
    steps = itertools.count()

    def fatal(call):
        return lambda *args, **options: die() if next(steps) == step else call(*args, **options)

    for name in ("pwritev", "fsync", "rename", "link", "unlink"):
        setattr(os, name, fatal(getattr(os, name)))


def on_small_disk(tmp_path, work):
    def mounted():
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "small", root], check=True)
        work(Scene(tmp_path))

    root = tmp_path / "store"
    root.mkdir()
    assert in_child(mounted) == 0


def fill(path):
    with suppress(OSError), open(path, "ab", buffering=0) as file:
        while True:
            file.write(bytes(MIB))


def test_a_kill_at_any_step_leaves_whole_checkpoints_and_collectable_garbage(scene):
    claim = scene.claim()
    for step in itertools.count():
        checkpoint(claim, pages=b"older")
        previous = checkpoint(claim, pages=b"good")
        claim.collect()

        def work(step=step):
            die_at_step(step)
            checkpoint(claim, pages=b"next")
            claim.collect()

        status = in_child(work)
        claim.collect()
        assert previous in scene.sequences()
        assert [scene.contents(sequence)["pages"] for sequence in scene.sequences()] in (
            [b"good", b"older"],
            [b"next", b"good"],
        )
        assert len(scene.files("packs")) == len(scene.files("checkpoints")) == 2
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert step > 15
    assert scene.said == []
    scene.claim()
    assert list(scene.root.rglob("*.part")) == []


def test_a_kill_in_mid_stream(scene):
    def work():
        piped(claim.new_checkpoint(), "pages").write(noise(120 * MIB))
        die()

    claim = scene.claim()
    checkpoint(claim, pages=b"good")
    assert in_child(work) == -signal.SIGKILL
    assert len(scene.files("packs")) > 1
    scene.claim()
    assert len(scene.files("packs")) == 1
    assert scene.contents(*scene.sequences()) == {"pages": b"good"}


@needs_root
def test_a_full_disk_fails_the_pipes_and_keeps_the_last_checkpoint(tmp_path):
    def work(scene):
        claim = scene.claim()
        checkpoint(claim, pages=noise(MIB))
        with claim.new_checkpoint() as writer:
            idle = piped(writer, "idle")
            with pytest.raises(BrokenPipeError):
                piped(writer, "pages").writelines(noise(MIB, n) for n in itertools.count())
            with refused(Cause.RESOURCE_EXHAUSTED, scene.root, "full", "reprise rm"):
                writer.drain()
            for pipe in (idle, piped(writer, "late")):
                with pytest.raises(BrokenPipeError):
                    pipe.write(b"x")
        assert scene.contents(*scene.sequences()) == {"pages": noise(MIB)}
        checkpoint(claim, pages=noise(4 * MIB))

    on_small_disk(tmp_path, work)


@needs_root
def test_a_disk_that_a_killed_writer_filled_is_freed(tmp_path):
    def work(scene):
        claim = scene.claim()
        checkpoint(claim)
        if (pid := os.fork()) == 0:
            fill(scene.folder() / f"packs/{claim.new_checkpoint().sequence:08}-00")
            die()
        os.waitpid(pid, 0)
        claim.collect()
        assert len(scene.files("packs")) == 1
        checkpoint(claim)

    on_small_disk(tmp_path, work)


@needs_root
def test_a_full_disk_refuses_a_claim_and_allows_removal(tmp_path):
    def work(scene):
        claim = scene.claim()
        checkpoint(claim)
        claim.release(stopped=True)
        fill(scene.root / "filler")
        with refused(Cause.RESOURCE_EXHAUSTED, "full"):
            scene.claim()
        scene.catalog.remove("job")

    on_small_disk(tmp_path, work)


@needs_root
def test_a_read_only_store_can_be_read_but_not_claimed(tmp_path):
    def work(scene):
        checkpoint(scene.claim())
        subprocess.run(["mount", "-o", "remount,ro", scene.root], check=True)
        assert scene.reader(1).verify()
        with refused(Cause.PERMISSION_DENIED, scene.root, "read-only"):
            scene.claim()

    on_small_disk(tmp_path, work)


def test_a_commit_that_lands_but_reports_failure_keeps_its_packs(tmp_path):
    def create(store, key, data):
        created = store.create(key, data)
        if key.endswith("records/3"):
            raise RepriseError("lost reply", cause=Cause.UNAVAILABLE)
        return created

    scene = Scene(tmp_path, wrap=lambda store: Altered(store, create=create))
    with refused(Cause.UNAVAILABLE):
        checkpoint(scene.claim(), pages=b"landed")
    assert scene.contents(*scene.sequences()) == {"pages": b"landed"}


def test_a_store_that_hangs_times_out(scene):
    def hang(store, key, *rest):
        revived.wait()

    revived = threading.Event()
    store = Watched(Altered(scene.store, put=hang, list=hang), stall_seconds=0.05)
    for operation in (lambda: store.put("u/a", []), lambda: store.list("u/")):
        with refused(Cause.UNAVAILABLE, scene.root, "not answered"):
            operation()
    revived.set()


def test_a_store_is_not_blamed_for_a_slow_caller(scene, monkeypatch):
    def put(store, key, buffers):
        list(buffers)

    def slow():
        clock.monotonic = lambda: 1000
        looked.clear()
        looked.wait()
        yield b"x"

    def wait(call, seconds):
        looked.set()
        return real_wait(call, 0.001)

    clock, looked, real_wait = Mock(monotonic=lambda: 0), threading.Event(), Background.wait
    monkeypatch.setattr(watched, "time", clock)
    monkeypatch.setattr(Background, "wait", wait)
    Watched(Altered(scene.store, put=put)).put("u/a", slow())


def test_a_failed_manifest_leaves_nothing(tmp_path):
    def put(store, key, buffers):
        store.put(key, buffers)
        if key.endswith(".manifest"):
            raise RepriseError("lost reply", cause=Cause.UNAVAILABLE)

    scene = Scene(tmp_path, wrap=lambda store: Altered(store, put=put))
    with scene.claim().new_checkpoint() as writer, refused(Cause.UNAVAILABLE):
        writer.add_bytes("pages", b"x")
        writer.commit(Part(), "test")
    assert scene.sequences() == scene.files("packs") == scene.files("checkpoints") == []
