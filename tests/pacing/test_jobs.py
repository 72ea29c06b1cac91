"""Real jobs. What is asserted is order and content, which a loaded machine does not change."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from testbed import wait_until
from tests.desk import PATIENCE, stages
from tests.pacing.hoarding import assert_continues, hoarder


def wait_for_checkpoint(desk, reason):
    def found():
        return [c for c in desk.show()["checkpoints"] if c["reason"] == reason]

    return wait_until(found, PATIENCE, f"a checkpoint for the reason {reason}")[0]


@pytest.fixture
def store(site):
    folder = Path(tempfile.mkdtemp(dir=site.state))
    folder.chmod(0o1777)
    return folder


@pytest.fixture
def desk(desk, store):
    """A node's forecasts follow the store's past checkpoints, which other tests hold up."""
    desk.env["REPRISE_STORE"] = str(store)
    return desk


def wait_for_leases(store, count):
    def owners():
        try:
            return {path.stat().st_uid for path in store.glob("lease.*")}
        except FileNotFoundError:
            return set()

    wait_until(lambda: len(owners()) >= count, PATIENCE, f"leases of {count} users")


@pytest.mark.slow
def test_an_eviction_overtakes_another_users_periodic_checkpoint_on_another_node(
    site, store, new_desk
):
    """Shortest first, first come or equal shares would all finish the periodic one sooner."""
    flags = ["--store", str(store), "--store-bandwidth", "6MB/s"]
    alice, bob = new_desk(site.hosts["a"]), new_desk(site.hosts["b"], "bob")
    evicted = alice.start(hoarder(36), *flags, "--grace", "10m").wait_for("ready")
    periodic = bob.start(hoarder(30), *flags, "--every", "4s").wait_for("ready")
    wait_for_leases(store, 1)
    evicted.evict()
    periodic.evict()

    def committed(desk):
        return min(os.path.getmtime(m) for m in store.glob(f"*/{desk.name}/checkpoints/*"))

    assert committed(alice) < committed(bob)
    wait_until(lambda: not list(store.glob("lease.*")), PATIENCE, "the leases to be withdrawn")
    faster = ["--store", str(store), "--store-bandwidth", "40MB/s"]
    assert_continues(alice, hoarder(36), *faster)
    assert_continues(bob, hoarder(30), *faster)


def test_a_restore_keeps_to_the_budget(desk):
    desk.start(hoarder(20)).wait_for("ready").evict()
    desk.write("go")
    said = desk.start(hoarder(20), "--store-bandwidth", "10MB/s", "--json").expect(0).said
    assert json.loads(said.splitlines()[0])["checkpoint"]["seconds"] > 1.5
    assert (desk.read("out"), desk.read("starts")) == ("ready\nintact\n", "x")


def test_a_checkpoint_goes_ahead_where_no_lease_can_be_written(desk, store):
    flags = ["--store", str(store), "--store-bandwidth", "200MB/s"]
    running = desk.start(hoarder(20), *flags).wait_for("ready")
    store.chmod(0o755)
    running.evict()
    (checkpoint,) = desk.json("show", desk.name, "--store", str(store))["checkpoints"]
    assert checkpoint["seconds"] > 1.2  # At a sixteenth of the budget.
    assert_continues(desk, hoarder(20), *flags)


def test_a_coming_deadline_is_booked_and_the_booking_ends_with_the_job(desk, store):
    flags = ["--store", str(store), "--store-bandwidth", "1GB/s", "--time-limit", "9m"]
    running = desk.start(stages(1), *flags)
    wait_for_leases(store, 1)
    desk.write("go")
    running.expect(0)
    wait_until(lambda: not list(store.glob("lease.*")), PATIENCE, "its withdrawal")


@pytest.mark.slow
def test_after_an_upload_ahead_the_last_checkpoint_is_only_the_difference(desk):
    desk.start(hoarder(40), "--max-bandwidth", "8MB/s", "--time-limit", "50s").expect(85)
    last, ahead = desk.show()["checkpoints"]
    assert (last["reason"], ahead["reason"]) == ("deadline", "ahead")
    first, *others = sorted({pack.name[:8] for pack in desk.stored("packs/*")})
    assert sum(pack.stat().st_size for pack in desk.stored(f"packs/{first}-*")) > 40e6
    assert sum(pack.stat().st_size for pack in desk.stored(f"packs/{others[-1]}-*")) < 4e6
    assert_continues(desk, hoarder(40))


def test_a_job_too_large_for_its_notice_is_told_so_and_saved_periodically(desk):
    flags = ["--max-bandwidth", "10MB/s", "--grace", "2s", "--mtbf", "5s"]
    running = desk.start(hoarder(20), *flags).wait_to_say("but an eviction gives it 2s")
    assert wait_for_checkpoint(desk, "periodic")["predicted_seconds"] > 1
    assert running.said.count("an eviction gives it") == 1
    assert "It is checkpointed about every" in running.said


def test_a_job_is_told_of_its_growth_and_of_a_time_limit_that_it_misses(desk):
    job = desk.script("pause(0)\nmemory = os.urandom(60_000_000)\npause(1)")
    running = desk.start(job, "--max-bandwidth", "1MB/s", "--grace", "2s", "--every", "never")
    desk.reach(running.wait_to_say("an eviction gives it"), 1)
    wait_until(lambda: re.search(r"reached [4-9]\d\S* MB.*checkpoint\.", running.said), PATIENCE)
    desk.write("go")
    running.expect(0)
    (desk.folder / "go").unlink()
    late = desk.start(hoarder(20), "--max-bandwidth", "1MB/s", "--time-limit", "3s")
    late.wait_to_say("is past its --time-limit")


def test_files_that_travel_with_the_job_count_as_its_size(desk):
    job = desk.script("""
        with open("scratch/data", "wb") as file:
            for _ in range(80):
                file.write(os.urandom(10**6))
        pause(0)
    """)
    desk.run(["mkdir", "scratch"])
    flags = ["--max-bandwidth", "10MB/s", "--grace", "8s", "--every", "never"]
    running = desk.start(job, "--carry", "scratch", *flags)
    running.wait_to_say("but an eviction gives it 8s")
    desk.write("go")
    running.expect(0)


def test_every_auto_follows_the_time_between_failures(desk, new_desk):
    steady = new_desk(desk.host)
    steady.start(stages(1), "--every", "auto").wait_for("stage 0")
    desk.start(stages(1), "--every", "auto", "--mtbf", "2s").wait_for("stage 0")
    wait_until(lambda: wait_for_checkpoint(desk, "periodic")["sequence"] > 1, PATIENCE, "two")
    assert steady.show()["checkpoints"] == []
