"""What an ordinary user reads on a real agent's port."""

import time

import pytest

from testbed import wait_until
from tests.desk import OBSTACLE, PATIENCE, PYTHON, stages
from tests.monitoring.scraping import Scrape, get, promtool

pytestmark = pytest.mark.xdist_group("monitoring")
JOB = stages(2)


def test_a_job_through_a_checkpoint_an_eviction_and_a_restore(host, desk):
    before, began = Scrape.of(host), time.time()
    running = desk.start(JOB, "--grace", "100s").wait_for("stage 0")
    unsaved = Scrape.of(host)
    assert unsaved("jobs") == 1
    assert 0 < unsaved("checkpoint_age_seconds") < time.time() - began
    assert unsaved("at_risk_seconds") == unsaved("checkpoint_age_seconds")

    asked = time.time()
    taken = desk.checkpoint()
    saved = Scrape.of(host)
    grown = saved.since(before)
    assert saved("checkpoint_age_seconds") < time.time() - asked
    assert grown("checkpoint_seconds_sum", reason="request") == pytest.approx(taken["seconds"])
    assert grown("written_bytes_total") == taken["written_bytes"]
    assert grown("checkpoint_bytes_sum") == taken["logical_bytes"]
    frozen = taken["phases"]["dump"] + taken["phases"]["capture"]
    assert grown("freeze_seconds_sum") == pytest.approx(frozen, abs=0.002)
    assert desk.name not in saved.text

    warned = time.time()
    running.evict()
    ended = time.time()
    desk.finish(JOB, "--grace", "100s")
    desk.assert_continued(JOB)
    after = Scrape.of(host)
    grown = after.since(before)
    assert 100 - (ended - warned) < grown("deadline_margin_seconds_sum") < 100
    assert grown("freeze_seconds_count") == grown("restore_seconds_count") == 1
    assert warned - asked < grown("saved_seconds_total") < ended - began
    assert grown("runs_total", ending="stopped") == grown("runs_total", ending="exited") == 1
    for nothing in ("deadline_misses", "failures", "lost_seconds", "saved_gpu_seconds"):
        assert grown(f"{nothing}_total") == 0
    assert after("jobs") == after("checkpoint_age_seconds") == 0
    assert after.series == saved.series == before.series
    assert len(after.series) < 300
    promtool("check", "metrics", input=after.text)


def test_a_job_that_is_killed_after_its_last_checkpoint_failed(host, desk):
    before = Scrape.of(host)
    running = desk.reach(desk.start(desk.script(f"{OBSTACLE}\npause(0)")), 0)
    running.process.terminate()
    running.wait_to_say("could not be checkpointed").wait()
    wait_until(lambda: Scrape.of(host).since(before)("runs_total"), PATIENCE, "the release")
    grown = Scrape.of(host).since(before)
    assert grown("failures_total", operation="checkpoint", cause="FAILED_PRECONDITION") == 1
    assert grown("deadline_misses_total", kind="unsaved") == grown("deadline_misses_total") == 1


def test_a_new_agent_counts_nothing_again_and_names_jobs_if_asked(host, desk, configure):
    desk.name = 'x"} 1\\ é'
    running = desk.start(JOB, "--grace", "1ms").wait_for("stage 0")
    desk.checkpoint()
    configure('metrics-per-job = true\nhttp-address = "::"')
    owner = str(desk.folder.stat().st_uid)
    assert Scrape.of(host)("unsaved_seconds", owner=owner, name=desk.name) > 0
    assert get(host, "/readyz", address="127.0.0.2")[0] == 200
    running.evict()
    after = Scrape.of(host)
    assert after("checkpoint_seconds_count") == after("deadline_misses_total", kind="late") == 1


def test_only_loopback_and_only_three_pages(host):
    Scrape.of(host)
    assert [get(host, page)[0] for page in ("/healthz", "/readyz?x", "/")] == [200, 200, 404]
    assert get(host, "/metrics", address="127.0.0.2")[0] == 0


@pytest.mark.slow
def test_a_taken_port_stops_no_job_and_is_tried_again(host, desk, configure):
    hold = "import socket, sys; s = socket.create_server(('', 9999)); print(flush=True); input()"
    with host.popen([PYTHON, "-c", hold], user="bob", stdin=-1, stdout=-1) as squatter:
        squatter.stdout.readline()
        configure("http-port = 9999")
        desk.finish(JOB)
        wait_until(lambda: "cannot listen on port 9999" in host.agent.log.read_text(), PATIENCE)
        squatter.communicate("\n")
    wait_until(lambda: get(host, "/metrics", 9999)[0] == 200, PATIENCE, "the port")


@pytest.mark.slow
def test_a_fallback_loses_the_work_between_two_checkpoints(host, desk):
    before = Scrape.of(host)
    running = desk.start(JOB).wait_for("stage 0")
    desk.checkpoint()
    between = time.time()
    desk.write("go-0")
    running.wait_for("stage 1")
    least = time.time() - between
    running.evict()
    desk.stored("checkpoints/*")[-1].write_text("damaged")
    desk.finish(JOB, falls_back=True)
    grown = Scrape.of(host).since(before)
    assert grown("restore_fallbacks_total") == 1
    assert grown("lost_seconds_total") > least
