"""A process that gets the id of one that has ended is not taken for it."""

import signal
import subprocess

import pytest

from reprise_core.linux import processes
from testbed import Site, wait_until
from tests.desk import PATIENCE, PRODUCT, PYTHON, REPRISE, stages

pytestmark = pytest.mark.slow

# As root, who may choose the next id of the site's PID namespace.
SUCCESSOR = """
import os, pathlib, sys, time
wanted, uid = map(int, sys.argv[1:])
last = pathlib.Path("/proc/sys/kernel/ns_last_pid")
for _ in range(1000):
    last.write_text(str(wanted - 1))
    child = os.fork()
    last.write_text(str(wanted + 1000))  # Or the next would take another's id.
    if child == 0:
        if os.getpid() == wanted:
            os.setgid(uid), os.setuid(uid)
            print(flush=True)
            time.sleep(600)
        os._exit(0)
    os.waitpid(child, 0)
    if child == wanted:
        break
    time.sleep(0.05)
"""

# Its child goes on with the connection that it has made.
ORPHANED_CALLER = """
import os, socket, sys
door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
door.connect("/run/reprise/door")
if os.fork():
    os._exit(0)
os.setsid()  # A session keeps its leader's id in use.
door.send(b"hello")
token = door.recv(256).decode().split()[1]
import grpc
from reprise_proto.client import Client
from reprise_proto.v1.agent_pb2 import RegisterRequest
request = RegisterRequest(run_id="a", job={"name": "a"}, description={"command": [b"true"]})
try:
    print(Client("/run/reprise").stub.Register(request, metadata=[("reprise-token", token)]))
except grpc.RpcError as error:
    print(error.code().name, error.details())
"""


@pytest.fixture(scope="module")
def site():
    """Of its own, since its agent is disturbed."""
    with Site(REPRISE, agent_config='heartbeat = "8s"') as site:
        site.add_host("a")
        yield site


def take_over(desk, pid):
    """Returns a process of that desk's user which the site knows as `pid`."""
    argv = [PYTHON, "-c", SUCCESSOR, str(pid), str(desk.folder.stat().st_uid)]
    parent = desk.host.popen(argv, stdout=subprocess.PIPE)
    desk.started.append(parent)
    assert parent.stdout.readline() == "\n"
    (child,) = processes.children(parent.pid)
    return processes.Process.find(child)


@pytest.mark.parametrize("user", ["bob", "alice"])
def test_a_new_agent_leaves_those_alone_who_have_a_dead_jobs_ids(desk, new_desk, user):
    job, heir = stages(1), new_desk(desk.host, user)
    running = desk.start(job).wait_for("stage 0")
    desk.checkpoint()
    pids = list(map(processes.inner_pid, processes.Process.find(running.process.pid).tree()))
    desk.host.agent.kill()
    running.kill()
    heirs = [take_over(heir, pid) for pid in pids]
    desk.host.agent.start()

    desk.refused("checkpoint", desk.name, "--stop")
    wait_until(lambda: desk.show()["state"] == "interrupted", PATIENCE, "the release")
    assert len(desk.show()["checkpoints"]) == 1
    desk.finish(job)
    desk.assert_continued(job)
    assert [process.alive() for process in heirs] == [True] * 4  # Shim, recorder, init, job.


def test_a_caller_cannot_stand_for_the_next_process_with_its_id(desk, bob):
    agent = desk.host.agent.process
    agent.send_signal(signal.SIGSTOP)  # So that it looks for the caller only once that is gone.
    try:
        argv = [PRODUCT / "bin/python", "-c", ORPHANED_CALLER]
        caller = desk.host.popen(argv, user=desk.user, stdout=subprocess.PIPE)
        pid = desk.host.pid_of(caller)
        assert caller.wait(PATIENCE) == 0
        heir = take_over(bob, pid)
    finally:
        agent.send_signal(signal.SIGCONT)
    assert caller.stdout.read().startswith(f"PERMISSION_DENIED process {pid} has ended, or is not")
    assert heir.alive()
