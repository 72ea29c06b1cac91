"""Each call, over TLS, on real jobs."""

import itertools
import shutil
import threading
import time

import pytest

from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import Event
from reprise_proto.v1.scheduler_pb2 import JobRef, LiveJob, WatchEventsRequest
from testbed import wait_until
from tests.api.centre import ALICE, BOB, PORT, begin, begin_slow, listed, refusal
from tests.desk import PATIENCE, PRODUCT, PYTHON, stages
from tests.monitoring.scraping import get
from tests.slurm.batch import enrich

pytestmark = pytest.mark.xdist_group("api")


def kinds_until(events, last):
    kinds = []
    while last not in kinds:
        kinds.append(Event.Kind.Name(next(events).kind).removeprefix("KIND_"))
    return kinds


def test_a_job_is_listed_ranked_checkpointed_and_stopped(node, desk, new_desk):
    cursor, bob = node.jobs().cursor, new_desk(desk.host, "bob")
    running, job = begin(node, desk)
    begin(node, bob, megabytes=80)
    assert (job.job.owner, job.HasField("last_checkpoint")) == (ALICE, False)
    assert job.predicted_seconds > 0
    assert not job.HasField("seconds_left")
    (large,) = node.jobs(BOB).jobs
    assert large.memory_bytes > 80 << 20 > job.memory_bytes
    assert [victim.name for victim in node.victims()] == [desk.name, bob.name]
    with refusal("NOT_FOUND", "no checkpoint"):
        node.fit(ALICE, desk.name)

    with refusal("NOT_FOUND", f"user {BOB} has no job"):
        node.checkpoint(JobRef(owner=BOB, run_id=job.job.run_id))

    asked = time.time()
    saved = node.checkpoint(job)
    job = listed(node, desk)
    assert (saved.stopped, job.last_checkpoint) == (False, saved.checkpoint)
    assert 0 < job.seconds_at_risk < time.time() - asked
    fit = node.fit(ALICE, desk.name)
    assert (fit.fits, fit.checkpoint.sequence, fit.unchecked) == (True, 1, [])

    stopped = node.checkpoint(node.victims()[0], stop=True, operation_id=desk.name)
    running.expect(85)
    assert {path.stat().st_uid for path in desk.stored("**/*")} == {ALICE}
    heard = kinds_until(node.events(cursor, owner=ALICE, name=desk.name), "ENDED")
    assert heard == ["STARTED", "CHECKPOINTED", "CHECKPOINTED", "ENDED"]
    assert "PHASE" in kinds_until(node.events(cursor, name=desk.name, progress=True), "ENDED")

    # A repeat is answered although that run is gone, and leaves the next one alone.
    running = desk.start(stages(1)).wait_to_say("continuing")
    assert node.checkpoint(job, stop=True, operation_id=desk.name) == stopped
    with refusal("ALREADY_EXISTS", "another request"):
        node.checkpoint(job, operation_id=desk.name)
    with refusal("NOT_FOUND"):
        node.checkpoint(job, stop=True)
    desk.write("go")
    running.expect(0)
    desk.assert_continued(stages(1))


def test_a_deadline_is_set_moved_withdrawn_and_kept(centre, node, desk):
    running, job = begin(node, desk, "--grace=3s")
    first = {"job": {"owner": ALICE, "name": desk.name}, "operation_id": desk.name}
    answer = centre.call("SetJobDeadline", first | {"seconds_left": 500})
    assert 490 < answer["job"]["seconds_left"] <= 500
    assert 8990 < node.set_deadline(job, 9000).seconds_left <= 9000
    assert centre.call("SetJobDeadline", first | {"seconds_left": 500}) == answer
    assert listed(node, desk).seconds_left > 8000
    assert not node.set_deadline(job, None).HasField("seconds_left")

    node.set_deadline(job, 4)
    running.expect(85)
    assert desk.show()["checkpoints"][0]["reason"] == "deadline"
    desk.finish(stages(1))
    desk.assert_continued(stages(1))


def test_a_drain_stops_every_job_and_lets_none_in_until_it_is_undone(centre, node, desk, new_desk):
    cursor, bob = node.jobs().cursor, new_desk(desk.host, "bob")
    running, _ = begin(node, desk)
    saver = bob.script("""
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("saved")))
        pause(0)
    """)
    warned = bob.reach(bob.start(saver, "--notify=USR1"), 0)
    with refusal("FAILED_PRECONDITION", "--notify"):
        node.checkpoint(listed(node, bob))
    try:
        later = node.drain("new kernel", 3600)
        assert [3590 < job.seconds_left <= 3600 for job in later.jobs] == [True, True]
        running.wait_to_say("a is drained (new kernel)")
        assert not node.drain("new kernel", wait=True).jobs
        running.expect(85)
        assert (warned.expect(85), bob.read("out")) == (warned, "saved\n")
        assert node.jobs().draining.caller == "sched"
        assert "drained, and takes no jobs" in desk.start(stages(1)).expect(125).said
        assert "drained" in desk.reprise("doctor", check=False).stdout
        assert "reprise_drained 1" in get(centre.a, "/metrics")[1]
        drilled = desk.reprise("drill", "--", "true", check=False)
        assert "INCONCLUSIVE: The job could not start: a is drained" in drilled.stdout
    finally:
        assert "a takes jobs" in centre.admin("undrain").stderr
    assert not node.jobs().HasField("draining")
    heard = kinds_until(node.events(cursor, name="none"), "UNDRAINED")
    assert heard == ["DRAINING", "DRAINING", "UNDRAINED"]
    assert desk.show()["checkpoints"][0]["reason"] == "drain"
    desk.finish(stages(1))
    desk.assert_continued(stages(1))


def test_grpcurl_finds_the_calls_by_reflection(centre):
    assert "reprise.v1.Scheduler" in centre.grpcurl(f"a:{PORT}", "list").stdout
    described = centre.grpcurl(f"a:{PORT}", "describe", "reprise.v1.LiveJob").stdout
    assert "double seconds_at_risk = 9;" in described
    assert centre.call("ListJobs", {})["node"] == "a"
    shims = centre.grpcurl("-d", "{}", f"a:{PORT}", "reprise.v1.Agent/List", check=False)
    assert "Code: Unimplemented" in shims.stderr


JOB = {"job": {"owner": ALICE, "name": "none"}}


@pytest.mark.parametrize(
    ("method", "sent", "code"),
    [
        ("CheckpointJob", JOB, "NotFound"),
        ("CheckpointJob", {}, "InvalidArgument"),
        ("CheckpointJob", JOB | {"requeue": True}, "InvalidArgument"),
        ("CheckpointJob", JOB | {"operation_id": "x" * 257}, "InvalidArgument"),
        ("SetJobDeadline", JOB | {"seconds_left": "NaN"}, "InvalidArgument"),
        ("Drain", {"seconds_left": "Infinity"}, "InvalidArgument"),
        ("Drain", {"reason": "\x1b[2J"}, "InvalidArgument"),
        ("CheckFit", {"owner": ALICE, "name": ""}, "InvalidArgument"),
        ("CheckFit", {"owner": ALICE, "name": "x", "store": "relative"}, "InvalidArgument"),
        ("CheckFit", {"owner": 2**32 - 1, "name": "x"}, "InvalidArgument"),
        ("CheckFit", {"owner": 0, "name": "x", "store": "/elsewhere"}, "PermissionDenied"),
        ("CheckFit", {"owner": ALICE, "name": "x" * 70_000}, "ResourceExhausted"),
        ("WatchEvents", {"cursor": "yesterday"}, "InvalidArgument"),
        ("WatchEvents", {"cursor": "00000000-0"}, "OutOfRange"),
    ],
)
def test_a_bad_request_has_its_status(centre, method, sent, code):
    assert f"Code: {code}\n" in centre.call(method, sent, check=False)


def test_only_root_has_these_calls_on_the_socket(desk):
    assert "only root" in desk.refused("agent", "drain")


@pytest.mark.slow
def test_a_store_is_read_with_the_owners_rights(centre, node, desk):
    store = desk.folder / "private/store"
    desk.run(["mkdir", "private"])
    running, job = begin(node, desk, "--store", store)
    node.checkpoint(job, stop=True)
    running.expect(85)
    assert node.fit(ALICE, desk.name, store=str(store)).fits
    desk.host.run(["sh", "-c", f"chown root {store.parent} && chmod 700 {store.parent}"])
    with pytest.raises(RepriseError, match="Permission denied"):
        node.fit(ALICE, desk.name, store=str(store))


@pytest.mark.slow
def test_a_misfit_is_named_by_the_node_that_would_refuse_it(new_centre, new_desk):
    centre = new_centre()
    desk = new_desk(centre.a)
    centre.add_b()
    enrich(centre.site, "a")
    shutil.copy(shutil.which("sleep"), desk.folder / "nap")
    with centre.client() as a, centre.client(host="b") as b:
        running = desk.start(["./nap", "1000"], "--exclude", "nap")
        a.checkpoint(listed(a, desk), stop=True)
        running.expect(85)
        assert a.fit(ALICE, desk.name).fits
        assert [m.difference for m in b.fit(ALICE, desk.name).misfits] == ["this CPU lacks avx1024"]
        (desk.folder / "nap").unlink()
        assert [misfit.rule for misfit in a.fit(ALICE, desk.name).misfits] == ["file-present"]


@pytest.mark.slow
def test_a_call_ends_at_its_deadline_or_when_cancelled_and_the_checkpoint_goes_on(
    centre, node, desk
):
    _, job = begin_slow(node, desk, 12)
    with refusal("DEADLINE_EXCEEDED"):
        node.checkpoint(job, operation_id=desk.name, timeout=0.5)
    with centre.client() as other, refusal("CANCELLED"):
        threading.Timer(0.5, other.close).start()
        other.checkpoint(job, operation_id=desk.name)
    listed(node, desk, LiveJob.STATE_CHECKPOINTING)
    centre.relays["a"].lose_next_reply.set()
    assert node.checkpoint(job, operation_id=desk.name).checkpoint.sequence == 1
    assert not centre.relays["a"].lose_next_reply.is_set()
    assert len(desk.show()["checkpoints"]) == 1


@pytest.mark.slow
def test_calls_that_were_given_up_leave_room_for_others(centre, node):
    streams = [node._stub.WatchEvents(WatchEventsRequest()) for _ in range(256)]
    for stream in streams:
        stream.initial_metadata()
    with refusal("RESOURCE_EXHAUSTED"):
        node.jobs()
    assert "no job" in centre.a.run(["reprise", "show", "none"], check=False).stderr
    for stream in streams:
        stream.cancel()
    wait_until(lambda: not centre.call("ListJobs", {}, check=False), PATIENCE, "a free thread")


@pytest.mark.slow
def test_a_job_cannot_use_up_a_schedulers_operation_id(node, desk):
    running, job = begin(node, desk)
    script = f"""
from reprise_proto.client import Client
from reprise_proto.v1.agent_pb2 import CheckpointRequest, JobName
agent = Client("/run/reprise")
for id_ in ("evict", "scheduler/evict"):
    request = CheckpointRequest(job=JobName(name="{desk.name}"), operation_id=id_)
    agent.call(agent.stub.Checkpoint, request)
"""
    assert (
        "only a scheduler's" in desk.run([PRODUCT / "bin/python", "-c", script], check=False).stderr
    )
    assert node.checkpoint(job, stop=True, operation_id="evict").stopped
    running.expect(85)


@pytest.mark.slow
@pytest.mark.faults
def test_a_stop_a_deadline_and_a_drain_outlast_the_agent(new_centre, new_desk):
    centre = new_centre()
    desk, other = new_desk(centre.a), new_desk(centre.a, "bob")
    with centre.client() as node:
        running, job = begin_slow(node, desk, 8)
        staying, stays = begin(node, other)
        node.set_deadline(stays, 5000)
        node.drain("mending", 9000)
        events = node.events(node.jobs().cursor, progress=True)
        with refusal("DEADLINE_EXCEEDED"):
            node.checkpoint(job, stop=True, operation_id="stop", timeout=0.5)
        kinds_until(events, "PHASE")
        centre.a.agent.kill()
        centre.a.agent.start()
        with refusal("OUT_OF_RANGE", "restarted"):
            list(itertools.islice(events, 1000))
        running.expect(85)
        wait_until(lambda: len(node.jobs().jobs) == 1, PATIENCE, "the run to be gone")
        centre.a.agent.restart()
        stopped = node.checkpoint(job, stop=True, operation_id="stop")
        assert (stopped.stopped, stopped.checkpoint.sequence) == (True, 1)
        assert node.jobs().draining.reason == "mending"
        assert 4000 < listed(node, other).seconds_left < 5000

        threading.Timer(1, node.undrain).start()
        with refusal("ABORTED", "no longer drained"):
            node.drain("mending", 9000, wait=True)
        assert "has no jobs" in centre.admin("drain").stderr
        staying.expect(85)
        node.undrain()
    desk.finish([PYTHON, "job.py"])
    desk.assert_continued([PYTHON, "job.py"])
