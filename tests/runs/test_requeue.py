"""The shim's request for another slice."""

import threading
import time
from concurrent.futures import wait
from types import SimpleNamespace

from reprise_proto.v1 import agent_pb2 as api
from reprise_shim.requeue import Requeue
from reprise_shim.scheduler import Allocation
from tests.runs.rig import PATIENCE, in_thread


def test_a_job_that_exits_while_it_is_being_requeued_waits_for_the_answer():
    asking, answered, calls = threading.Event(), threading.Event(), []

    def requeue(name, checkpointed):
        calls.append(name)
        asking.set()
        return answered.wait(PATIENCE)

    agent = SimpleNamespace(
        stub=SimpleNamespace(List=None), client=SimpleNamespace(call=lambda *_: api.ListResponse())
    )
    context = SimpleNamespace(
        agent=agent, scheduler=SimpleNamespace(requeue=requeue), say=lambda *_: None
    )
    allocation = Allocation("slurm-7", "7", 0, "Slurm", "7", seconds=None, spans_nodes=False)
    slices = Requeue(context, api.RegisterRequest(), allocation, time.monotonic() - 600, None)
    slices.scheduling.most_requeues = 9
    in_thread(slices.after_stop)
    assert asking.wait(PATIENCE)
    main = in_thread(lambda: (slices.after_stop(), slices.granted)[1])
    wait([main], 0.2)  # Long enough to return, if it would.
    answered.set()
    assert (main.result(PATIENCE), len(calls)) == (True, 1)
