"""Storage as a user meets it, through `reprise` and real CRIU."""

import os
import shutil
from pathlib import Path

import pytest

from reprise_agent.runs.node import Node
from reprise_agent.runs.stored import StoredJobs
from reprise_core.settings import Settings
from reprise_proto.units import format_size
from reprise_proto.v1.agent_pb2 import Event
from testbed import wait_until
from tests.desk import PYTHON, stages
from tests.storage.scene import MIB, checkpoint, flip, noise

# Unlike `stages`, each stage renews a block of its memory, so that every checkpoint has packs.
CHANGING = [
    PYTHON,
    "-c",
    """
import os, random, time, zlib
open("starts", "a").write("x")
fixed = random.Random(-1).randbytes(24 << 20)
for stage in range(3):
    block = random.Random(stage).randbytes(1 << 20)
    print("stage", stage, flush=True)
    while not (os.path.exists(f"go-{stage}") or os.path.exists("go")):
        time.sleep(0.01)
    print(zlib.crc32(block, zlib.crc32(fixed)), flush=True)
""",
]

HARMS = {
    "flipped": lambda pack, other: flip(pack, 0),
    "missing": lambda pack, other: pack.unlink(),
    "truncated": lambda pack, other: os.truncate(pack, 100),
    "swapped": lambda pack, other: shutil.copyfile(other, pack),
}


def two_checkpoints(desk, *flags):
    desk.start(CHANGING, *flags).wait_for("stage 0").evict()
    running = desk.start(CHANGING).wait_to_say("continuing")
    desk.write("go-0")
    running.wait_for("stage 1").evict()


def size(packs):
    return sum(pack.stat().st_size for pack in packs)


@pytest.mark.faults
@pytest.mark.parametrize(
    "harm", ["flipped", *(pytest.param(h, marks=pytest.mark.slow) for h in list(HARMS)[1:])]
)
def test_a_restored_job_shares_its_pages_and_falls_back_from_damage(desk, harm):
    two_checkpoints(desk, "--encrypt")
    older, newer = desk.stored("packs/00000001-*"), desk.stored("packs/00000002-*")
    assert size(newer) < size(older) / 2
    assert not any(b"stage" in pack.read_bytes() for pack in older + newer)
    HARMS[harm](newer[0], older[0])
    verified = desk.reprise("verify", desk.name, check=False)
    assert verified.returncode == 1
    assert f"Checkpoint 2: {newer[0]} is damaged" in verified.stdout
    assert "Checkpoint 1: whole" in verified.stdout
    said = desk.finish(CHANGING, falls_back=True).said
    assert "fell back from checkpoint 2" in said
    assert newer[0].name in said
    assert desk.read("out").endswith(desk.uninterrupted(CHANGING).partition("stage 0\n")[2])
    assert desk.read("starts") == "x"


def test_pinned_checkpoints_outlast_the_job_and_are_not_dropped_unasked(desk):
    running = desk.start(stages(1), "--pin", "--keep", "3").wait_for("stage 0")
    for _ in range(4):
        desk.checkpoint()
    desk.write("go")
    running.expect(0)
    assert [kept["sequence"] for kept in desk.show()["checkpoints"]] == [4, 3, 2]
    assert "pinned" in desk.refused("run", "--name", desk.name, "--", *stages(1))
    desk.finish(stages(1), "--fresh")
    assert not desk.stored("packs/*")


def test_the_next_launch_expires_a_killed_job(desk):
    desk.env["REPRISE_STORE"] = "own"  # One with many jobs is swept only once a day.
    running = desk.start(stages(1), "--expire", "1s").wait_for("stage 0")
    desk.checkpoint()
    running.kill()

    def expired():
        desk.reprise("run", "--name", f"{desk.name}-other", "--", "true")
        return not desk.stored("packs/*")

    wait_until(expired)
    assert "expired" in desk.finish(stages(1)).said


def test_a_small_store_is_reported_at_launch(desk):
    store = desk.folder / "small"
    store.mkdir()
    desk.host.run(["mount", "-t", "tmpfs", "-o", "size=2m", "small", store])
    try:
        said = desk.reprise("run", "--store", store, "--", "true").stderr
    finally:
        desk.host.run(["umount", "--lazy", store])
    assert f"its file system leaves {format_size(2 << 20)} in the store {store}" in said


def test_a_job_that_outgrows_its_store_is_told_before_any_checkpoint(desk):
    store = desk.folder / "small"
    store.mkdir()
    desk.host.run(["mount", "-t", "tmpfs", "-o", "size=30m", "small", store])
    job = desk.script("memory = os.urandom(40_000_000)\npause(0)")
    try:
        running = desk.reach(desk.start(job, "--store", store), 0)
        running.wait_to_say("cannot be checkpointed as it is: its file system leaves")
        desk.write("go")
        running.expect(0)
    finally:
        desk.host.run(["umount", "--lazy", store])


def test_a_job_continues_when_only_the_new_root_key_is_left(no_site, new_desk):
    desk, command = new_desk(no_site.hosts["a"]), stages(2)
    key = desk.folder / "key"
    desk.env |= {"REPRISE_KEY": str(key), "REPRISE_STORE": str(desk.folder / "store")}
    running = desk.start(command).wait_for("stage 0")
    desk.checkpoint()
    assert Path(desk.json("agent", "rotate")["key"]) == key
    new, old = key.read_text().splitlines()
    key.write_text(new)
    assert "another key" in desk.refused("verify", desk.name)
    assert desk.reprise("agent", "rewrap", check=False).returncode == 1
    key.write_text(f"{new}\n{old}\n")
    assert "no job in" in desk.refused("agent", "rewrap", "--store", "mistyped")
    assert [desk.json("agent", "rewrap")["changed"] for _ in range(2)] == [1, 0]
    key.write_text(new)
    running.evict()
    desk.finish(command)
    desk.assert_continued(command)


def test_verify_reports_its_progress(scene, tmp_path):
    checkpoint(scene.claim(), pages=noise(3 * MIB))
    node = Node(Settings(key=scene.key.path), tmp_path)
    StoredJobs(node, str(scene.root), scene.owner).verify("job")
    event = next(node.events.follow(replay=True, wanted=lambda: True))
    assert (event.kind, event.name, event.operation_id) == (Event.KIND_PROGRESS, "job", "verify")
    assert 0 < event.bytes < event.total_bytes == 3 * MIB
