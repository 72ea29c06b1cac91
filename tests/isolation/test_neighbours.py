"""What another user knows of a job, and what its own user stores, give no hold on it."""

import shutil
from dataclasses import replace

import pytest

from tests.desk import PRODUCT, stages

CALLS = """
import sys
from reprise_proto.client import Client
from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import *
agent, (run_id, name) = Client("/run/reprise"), sys.argv[1:]
print(name in str(agent.call(agent.stub.Victims, VictimsRequest())))
for method, request in [
    (agent.stub.SetDeadline, SetDeadlineRequest(run_id=run_id, seconds_left=0)),
    (agent.stub.Attach, AttachRequest(run_id=run_id, init_pid=1)),
    (agent.stub.Restore, RestoreRequest(run_id=run_id)),
    (agent.stub.Release, ReleaseRequest(run_id=run_id, interrupted=True)),
    (agent.stub.List, ListRequest(all_users=True)),
]:
    try:
        print(agent.call(method, request))
    except RepriseError as error:
        print(error.cause.name)
"""


def run_id_of(desk):
    script = f"""
from reprise_proto.scheduler import Scheduler
print(*(job.job.run_id for job in Scheduler.local().jobs().jobs if job.job.name == "{desk.name}"))
"""
    (run_id,) = desk.host.run([PRODUCT / "bin/python", "-c", script]).stdout.split()
    return run_id


@pytest.mark.slow
def test_another_user_can_do_nothing_with_a_runs_id_its_name_or_its_folder(desk, bob):
    job = stages(1)
    running = desk.start(job).wait_for("stage 0")
    desk.checkpoint()
    said = bob.run([PRODUCT / "bin/python", "-c", CALLS, run_id_of(desk), desk.name]).stdout
    assert said.split() == ["False", *["NOT_FOUND"] * 4, "PERMISSION_DENIED"]
    assert "no checkpoint" in bob.refused("run", "--name=copy", "--from", desk.name)

    hers = desk.stored("key")[0].parents[1]
    bob.shell(f"mkdir store; ln -s {hers} store/$(id -u)")
    for verb in (["show", desk.name], ["rm", desk.name], ["run", "--name", desk.name, "true"]):
        assert "link" in bob.refused(verb[0], "--store=store", *verb[1:])
    assert "no job" in bob.refused("show", f"../{hers.name}/{desk.name}")

    bob.reprise("run", "--name", desk.name, "true")
    assert (running.process.poll(), len(desk.show()["checkpoints"])) == (None, 1)
    desk.write("go")
    running.expect(0)
    desk.assert_continued(job)


@pytest.mark.slow
def test_files_swapped_in_from_the_users_other_job_are_refused(desk, new_desk):
    other, job = new_desk(desk.host), stages(1)
    for each in (desk, other):
        each.start(job).wait_for("stage 0").evict()
    swaps = [
        list(zip(desk.stored(what), other.stored(what), strict=True))
        for what in ("packs/*", "checkpoints/*", "key")
    ]
    for pairs in [*swaps, [pair for swap in swaps for pair in swap]]:
        kept = {own: own.read_bytes() for own, _ in pairs}
        for own, foreign in pairs:
            own.write_bytes(foreign.read_bytes())
        said = desk.start(job).expect(125).said
        assert "damaged" in said or "another job" in said
        for own, data in kept.items():
            own.write_bytes(data)
    desk.finish(job)
    desk.assert_continued(job)


@pytest.mark.slow
def test_an_image_sealed_with_the_users_own_key_is_not_restored(desk, no_site, new_desk):
    job, alone = stages(1), replace(new_desk(no_site.hosts["a"]), name=desk.name)
    alone.start(job).wait_for("stage 0").evict()
    store = desk.folder / "store"
    shutil.copytree(alone.stored("key")[0].parents[2], store)
    desk.host.run(["chown", "-R", "alice:", store])
    own_key = desk.write("key", (alone.folder.parent / ".config/reprise/key").read_text(), 0o600)
    refused = desk.start(job, "--store", store, env={"REPRISE_KEY": own_key}).expect(125)
    assert "/etc/reprise/site.key" in refused.said
    assert not (desk.folder / "starts").exists()
