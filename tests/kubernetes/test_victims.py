"""The ranking of a node's jobs by what an eviction would cost."""

import json

import pytest

from testbed import wait_until
from tests.desk import PRODUCT, stages
from tests.jobs.test_obstacles import RING

pytestmark = pytest.mark.kubernetes

ASK = """
import json
from reprise_proto.client import Client
from reprise_proto.v1.agent_pb2 import VictimsRequest
agent = Client("/run/reprise")
victims = agent.call(agent.stub.Victims, VictimsRequest()).victims
print(json.dumps([(victim.name, victim.HasField("unsaved_since")) for victim in victims]))
"""


def test_a_job_that_can_be_saved_in_time_goes_before_one_that_cannot(desk, new_desk):
    slow, bob = new_desk(desk.host), new_desk(desk.host, "bob")
    flags = ("--max-bandwidth", "10kB/s", "--grace", "100s", "--every", "never")
    slow.start(stages(1), *flags).wait_for("stage 0")
    desk.start(stages(1), "--grace", "100s").wait_for("stage 0")

    def ranking(who):
        listed = json.loads(who.run([PRODUCT / "bin/python", "-c", ASK]).stdout)
        return [tuple(victim) for victim in listed if victim[0] in (desk.name, slow.name)]

    assert wait_until(lambda: len(found := ranking(desk)) == 2 and found) == [
        (desk.name, False),
        (slow.name, True),
    ]
    assert ranking(bob) == []


def test_a_job_that_cannot_be_saved_at_all_counts_its_whole_loss(desk):
    ring = f"import ctypes; libc = ctypes.CDLL(None); ring = {RING}"
    job = desk.script(f"{ring}; pause(0); os.close(ring); pause(1); pause(2)")
    running = desk.reach(desk.start(job, "--io-uring", "--grace", "100s"), 0)

    def is_unsaved():
        return dict(json.loads(desk.run([PRODUCT / "bin/python", "-c", ASK]).stdout))[desk.name]

    assert "io_uring" in desk.refused("checkpoint", desk.name)
    assert is_unsaved()
    desk.reach(running, 1)
    desk.checkpoint()
    assert not is_unsaved()
