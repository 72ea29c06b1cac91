"""Only one copy of a job can commit."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from reprise_agent.history import Superseded
from reprise_agent.linux.credentials import User
from reprise_agent.store.location import open_store
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.record_pb2 import JobRecord
from tests.storage.scene import JOB, Altered, Scene, checkpoint, refused


def watcher(folder, act):
    """Another node's view, in which `act` happens after each look at the heartbeat."""

    def get(store, key, *rest):
        try:
            return store.get(key, *rest)
        finally:
            if key.endswith("/heartbeat"):
                act()

    return Scene(folder, wrap=lambda store: Altered(store, get=get)).catalog


def test_a_job_is_stopped_continued_and_finished(scene):
    history = scene.catalog.open_or_create("job")
    assert history.wait_until_free(scene.said.append) is None
    first = scene.claim()
    assert history.is_live(scene.record())
    checkpoint(history.held(first.id))
    first.release(stopped=True, requeued=True)
    record = history.wait_until_free(scene.said.append)
    assert (record.state, record.requeued, record.job) == (JobRecord.STOPPED, True, JOB)
    assert not history.is_live(record)

    second = history.claim(record, JOB, "n2", 30, keep_checkpoints=True)
    assert (scene.record().runs, scene.record().requeued, scene.sequences()) == (2, False, [1])
    second.finish(3)
    second.release(stopped=False)
    assert (scene.record().state, scene.record().exit_status) == (JobRecord.FINISHED, 3)
    assert scene.said == []


def test_one_of_racing_claims_wins(scene):
    barrier = threading.Barrier(8)

    def race(node):
        history = scene.catalog.open_or_create("job")
        barrier.wait()
        try:
            return history.claim(None, JOB, node, 30, True).id
        except RepriseError as error:
            return error.cause

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(race, "abcdefgh"))
    assert [o for o in outcomes if o is not Cause.ALREADY_EXISTS] == [scene.record().claim.id]


def test_a_stale_claim_loses_even_if_its_number_was_pruned(scene):
    scene.claim().release(stopped=False)
    stale, current = scene.record(), scene.claim(node="n2")
    for _ in range(3):
        checkpoint(current)
    current.collect()
    assert not (scene.folder() / f"records/{stale.number + 1}").exists()
    with refused(Cause.ALREADY_EXISTS, "n2"):
        scene.catalog.open("job").claim(stale, JOB, "n3", 30, True)
    current.beat()


def test_a_silent_copy_is_waited_out(scene):
    scene.claim(heartbeat=0.05)
    assert scene.catalog.open("job").wait_until_free(scene.said.append) == scene.record()
    assert "n1" in scene.said[0]


def test_a_beating_copy_is_neither_replaced_nor_removed(scene, tmp_path):
    catalog = watcher(tmp_path, scene.claim(heartbeat=3600).beat)
    with refused(Cause.ALREADY_EXISTS, "already running on n1"):
        catalog.open("job").wait_until_free(scene.said.append)
    with refused(Cause.FAILED_PRECONDITION, "running on n1"):
        catalog.remove("job")
    (scene.folder() / "key").write_bytes(b"damaged")
    with refused(Cause.FAILED_PRECONDITION, "running on n1"):
        catalog.remove("job")


def test_the_wait_ends_when_the_copy_lets_go(scene, tmp_path):
    claim = scene.claim(heartbeat=3600)
    history = watcher(tmp_path, lambda: claim.release(stopped=True)).open("job")
    assert history.wait_until_free(scene.said.append).state == JobRecord.STOPPED


def test_the_wait_can_be_cancelled(scene, tmp_path):
    scene.claim(heartbeat=3600)
    cancelled = threading.Event()
    with refused(Cause.ABORTED):
        watcher(tmp_path, cancelled.set).open("job").wait_until_free(scene.said.append, cancelled)


def test_a_superseded_copy_changes_nothing(scene):
    old = scene.claim()
    with old.new_checkpoint() as writer:
        writer.add_bytes("pages", b"old")
        new = scene.claim(node="n2")
        checkpoint(new, pages=b"new")
        with pytest.raises(Superseded, match="n2"):
            writer.commit(Part(), "test")
    for act in (old.beat, old.new_checkpoint, lambda: old.finish(0), lambda: old.release(True)):
        with pytest.raises(Superseded):
            act()
    old.collect()
    new.collect()
    assert (scene.sequences(), scene.contents(2)) == ([2], {"pages": b"new"})
    assert len(scene.files("packs")) == len(scene.files("checkpoints")) == 1


def test_a_later_attempt_ends_an_earlier_one(scene):
    claim = scene.claim()
    with claim.new_checkpoint() as writer:
        checkpoint(claim)
        with refused(Cause.ABORTED, "later"):
            writer.commit(Part(), "test")
    assert scene.sequences() == [2]


@pytest.mark.parametrize("run_again", [False, True])
def test_removal_supersedes(scene, run_again):
    claim = scene.claim(heartbeat=0.01)
    scene.catalog.remove("job")
    if run_again:
        scene.claim()
    with pytest.raises(Superseded, match="removed"):
        claim.beat()
    assert scene.catalog.names() == ["job"] * run_again


@pytest.mark.faults
def test_a_store_that_vanishes_does_not_end_the_job(scene, tmp_path):
    claim = scene.claim()
    shutil.move(scene.root, tmp_path / "away")
    with refused(Cause.UNAVAILABLE, "mounted"):
        claim.beat()
    shutil.move(tmp_path / "away", scene.root)
    claim.beat()


@pytest.mark.faults
@pytest.mark.parametrize("operation", ["beat", "collect"])
@pytest.mark.parametrize("is_inherited", [False, True])
@pytest.mark.parametrize(("first", "length"), list(itertools.product(range(6), (1, 3, 4))))
def test_nor_does_one_that_comes_back_between_any_two_calls(
    tmp_path, operation, is_inherited, first, length
):
    calls, away = itertools.count(), ()
    empty = open_store(str(tmp_path / "mount point"), User.current(), tmp_path / "buckets.toml")

    def call(name, store, *arguments):
        return getattr(empty if next(calls) in away else store, name)(*arguments)

    altered = {name: partial(call, name) for name in ("get", "list", "put", "create", "delete")}
    scene = Scene(tmp_path, wrap=lambda store: Altered(store, **altered))
    checkpoint(scene.claim(node="earlier"), pages=b"kept")
    claim = scene.claim()
    claim = scene.catalog.open("job").held(claim.id) if is_inherited else claim
    calls, away = itertools.count(), range(first, first + length)
    try:
        getattr(claim, operation)()
    except Superseded:
        raise
    except RepriseError:
        pass
    away = ()
    claim.beat()
    assert scene.contents(1) == {"pages": b"kept"}


@pytest.mark.faults
def test_a_store_that_overwrites_is_refused(tmp_path):
    def overwrite(store, key, data):
        store.put(key, [data])
        return True

    scene = Scene(tmp_path, wrap=lambda store: Altered(store, create=overwrite))
    with refused(Cause.FAILED_PRECONDITION, "overwrites"):
        scene.claim()


def test_a_pin_that_comes_between_reading_and_claiming_is_kept(scene):
    checkpoint(claim := scene.claim())
    claim.release(stopped=True)
    seen, history = scene.record(), scene.catalog.open("job")
    history.amend(pin=True, orphaned=1)
    history.claim(seen, seen.job, "n2", 30, True)
    record = scene.record()
    assert (record.claim.node, record.policy.pin, record.orphaned) == ("n2", True, 0)
    assert scene.sequences() == [1]
