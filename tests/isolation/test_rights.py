"""Under a site agent, using Reprise gives nobody a right that they lacked."""

import shutil

from tests.desk import PRODUCT, PYTHON, stages

RIGHTS = "grep -E '^(Uid|Gid|Groups|Cap(Inh|Prm|Eff|Amb)|NoNewPrivs|Seccomp):' /proc/$$/status"


def test_a_restored_job_has_the_rights_that_it_had_and_its_keeper_has_none(desk):
    wait = "echo up; until [ -e go ]; do sleep 0.1; done"
    job = ["sh", "-c", f"{RIGHTS} >before; {wait}; {RIGHTS} >after; grep CapPrm /proc/1/status"]
    desk.start(job).wait_for("up").evict()
    desk.finish(job)
    assert desk.read("after") == desk.read("before")
    assert "CapPrm:\t0000000000000000" in desk.read("after")
    assert desk.read("out") == "up\nCapPrm:\t0000000000000000\n"


def test_another_user_can_neither_see_nor_stop_nor_restore_it(desk, new_desk):
    job = stages(1)
    running = desk.start(job).wait_for("stage 0")
    desk.checkpoint()
    bob = new_desk(desk.host, "bob")
    assert desk.name not in bob.reprise("ls").stdout
    for verb in (["show"], ["verify"], ["rm"], ["doctor"], ["checkpoint", "--stop"]):
        assert "no job" in bob.refused(*verb, desk.name)
    assert bob.run(["ls", desk.stored("key")[0].parent], check=False).returncode
    running.evict()

    bob.reprise("run", "true")
    stolen = desk.stored("key")[0].parent
    planted = stolen.parents[1] / str(bob.folder.stat().st_uid) / desk.name
    shutil.copytree(stolen, planted)
    bob.host.run(["chown", "-R", "bob:", planted])
    assert "another job or user" in bob.refused("run", "--name", desk.name, *job)
    bob.reprise("rm", desk.name)
    assert len(desk.show()["checkpoints"]) == 2


def test_the_store_is_written_as_the_user_and_the_key_is_not_theirs(desk):
    desk.start(stages(1)).wait_for("stage 0").evict()
    assert {path.stat().st_uid for path in desk.stored("**/*")} == {desk.folder.stat().st_uid}
    assert desk.run(["cat", "/etc/reprise/site.key"], check=False).returncode
    assert "root" in desk.refused("agent", "init")


def test_a_process_with_other_rights_is_never_dumped(desk):
    shutil.copy("/bin/sleep", desk.folder / "as-root")
    (desk.folder / "as-root").chmod(0o4755)
    job = desk.script("import subprocess; subprocess.Popen(['./as-root', '600']); pause(0)")
    desk.reach(desk.start(job, "--io-uring"), 0)
    assert "as-root" in desk.refused("checkpoint", desk.name)
    assert desk.stored("packs/*") == []


def test_files_are_put_back_with_the_users_rights(desk):
    desk.shell("mkdir place")
    job = desk.script("file = open('place/passwd', 'w'); pause(0)")
    desk.reach(desk.start(job), 0).evict()
    before = desk.host.path("/etc/passwd").read_text()
    desk.shell("rm -r place; ln -s /etc place")
    assert "Permission denied" in desk.start(job).expect(125).said
    assert desk.host.path("/etc/passwd").read_text() == before


CLIENT = """
import sys, grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from reprise_proto.client import Client
from reprise_proto.v1.agent_pb2 import *
agent = Client("/run/reprise")
"""


def test_the_api_needs_a_token_but_the_health_service_does_not(desk):
    script = """
channel = grpc.insecure_channel("unix:/run/reprise/grpc")
print(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status)
try: agent.stub.List(ListRequest())
except grpc.RpcError as error: print(error.code().name)
"""
    said = desk.run([PRODUCT / "bin/python", "-c", CLIENT + script]).stdout
    assert said == "1\nUNAUTHENTICATED\n"


def test_events_go_to_the_owner_alone_and_an_operation_can_be_repeated(desk, new_desk):
    running = desk.start(stages(1)).wait_for("stage 0")
    bob = new_desk(desk.host, "bob")
    listen = """
for event in agent.events(EventsRequest()):
    print(Event.Kind.Name(event.kind), event.name, flush=True)
"""
    listeners = []
    for who in (desk, bob):
        argv = [PRODUCT / "bin/python", "-c", CLIENT + listen]
        out = who.write("events")
        with out.open("w") as file:
            who.started.append(who.host.popen(argv, user=who.user, stdout=file))
        listeners.append(out)
        while "KIND_ENDED" not in out.read_text():  # Until it is surely listening.
            who.reprise("run", "true")
    twice = f"""
request = CheckpointRequest(job=JobName(name="{desk.name}"), operation_id="once")
print(*(agent.call(agent.stub.Checkpoint, request).checkpoint.sequence for _ in range(2)))
"""
    assert desk.run([PRODUCT / "bin/python", "-c", CLIENT + twice]).stdout == "1 1\n"
    running.wait_for(f"KIND_CHECKPOINTED {desk.name}", listeners[0])
    assert f"KIND_PHASE {desk.name}" in listeners[0].read_text()
    bob.reprise("run", "--name", "last", PYTHON, "-V")
    running.wait_for("KIND_ENDED last", listeners[1])
    assert desk.name not in listeners[1].read_text()
