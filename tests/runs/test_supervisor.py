"""Requests that overlap, and steps that fail, on the real classes and without CRIU."""

import contextlib
import threading
import time

import pytest

from reprise_agent.runs import supervisor
from reprise_agent.runs.planner import Planner
from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import ReleaseRequest
from testbed import wait_until
from tests.runs.rig import PATIENCE, Rig, in_thread


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(Rig(tmp_path)) as rig:
        yield rig


def asked(run, operation_id, reason, **options):
    """Returns once the run has taken note of the stop."""
    reply = in_thread(run.checkpoint, operation_id, reason, stop=True, **options)
    wait_until(lambda: operation_id in [each.id for each in run.state.requests], PATIENCE, reason)
    return reply


@pytest.mark.parametrize("reasons", [("signal", "request"), ("request", "signal")])
def test_an_eviction_is_requeued_whoever_else_asks_for_the_stop(rig, reasons):
    run = rig.running()
    replies = [asked(run, "first", reasons[0])]
    worker = rig.next_worker()
    replies.append(asked(run, "second", reasons[1]))
    worker.commit()
    assert [reply.result(PATIENCE).stopped for reply in replies] == [True, True]
    assert rig.claims["job"].released[0] == {"stopped": True, "requeued": True}
    assert run.release(ReleaseRequest()).requeue


def test_a_stop_that_never_began_stops_no_later_checkpoint(rig):
    def no_criu(_):
        raise RepriseError("there is no usable CRIU.")

    run, rig.node.configure = rig.running(), no_criu
    with pytest.raises(RepriseError, match="no usable CRIU"):
        run.checkpoint("stop", "request", stop=True)
    rig.node.configure = lambda _: None
    periodic = in_thread(run.checkpoint, "later", "periodic", stop=False)
    rig.next_worker().commit()
    assert not periodic.result(PATIENCE).stopped
    assert run.init.alive()


def test_an_eviction_keeps_its_deadline_when_an_earlier_one_fails(rig):
    run, now = rig.running(), time.monotonic()
    first = asked(run, "first", "signal", by=now + 20)
    worker = rig.next_worker()
    asked(run, "second", "deadline", by=now + 25)
    assert run.journal.run().evicted_by == now + 20
    worker.fail()
    assert "CRIU failed" in str(first.exception(PATIENCE))
    worker = rig.next_worker()
    assert (worker.journal.stop(), worker.journal.run().evicted_by) == ("deadline", now + 25)
    worker.commit()


def test_a_store_that_hangs_holds_up_no_other_job(rig):
    for name in ("a", "b", "c"):
        rig.left_running(name)
        rig.hanging[name] = threading.Event()
    rig.registry.recover()
    for name in ("c", "b"):  # One of them was not the first to ask.
        rig.hanging[name].set()
        rig.beats(name)
    assert rig.claims["a"].beats == 0


def test_a_plan_that_raises_costs_no_heartbeat_and_no_deadline(rig, monkeypatch):
    real, failures = Planner.plan, [ZeroDivisionError()]

    def plan(planner):
        if failures:
            raise failures.pop()
        return real(planner)

    monkeypatch.setattr(Planner, "plan", plan)
    run = rig.running()
    rig.beats()
    run.set_deadline(0)
    worker = rig.next_worker()
    assert (failures, worker.journal.stop()) == ([], "deadline")
    worker.commit()


def test_a_supervisor_that_dies_fails_its_callers_and_the_agents_health(rig, monkeypatch):
    run = rig.running()
    run.set_deadline(None)
    assert rig.registry.healthy
    monkeypatch.setattr(supervisor, "step", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(RepriseError, match="no longer has this run"):
            run.checkpoint("any", "request", stop=False)
    assert not rig.registry.healthy
