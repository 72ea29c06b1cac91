"""Counting what takes days, GPUs or several nodes to happen."""

import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from reprise_agent.monitoring.counters import Counters
from reprise_agent.runs.slices import open_slice
from reprise_proto.v1.agent_pb2 import ReleaseResponse
from reprise_proto.v1.record_pb2 import JobDescription, JobRecord
from reprise_proto.v1.worker_pb2 import Outcome, Run
from tests.monitoring.scraping import Scrape


@pytest.fixture
def metrics():
    return CollectorRegistry()


@pytest.fixture
def tally(metrics):
    return Counters(metrics)


@pytest.fixture
def read(metrics):
    def read(name, **labels):
        return Scrape(generate_latest(metrics).decode())(name, **labels)

    return read


def test_no_second_of_work_is_saved_twice(tally, read):
    record = JobRecord(state=JobRecord.INTERRUPTED)
    open_slice(record.job, None, 0, now=1000)
    # When each slice was last saved, ended, and followed by a run; and whether that one ran.
    for saved, ended, began, ran in [
        (1100, 1110, 2000, True),
        (2300, 2305, 3000, False),
        (2300, 3001, 4000, True),
        (2300, 4020, 5000, True),
    ]:
        del record.checkpoints[:]
        record.checkpoints.add(sequence=saved, created=saved)
        job = JobDescription()
        open_slice(job, record, ended, began)
        job.scheduling.never_ran = not ran
        record.job.CopyFrom(job)
        for part in range(2 * ran):
            run = Run(checkpoints=record.checkpoints, response={"scheduling": job.scheduling})
            run.request.group.index = part
            tally.operated(run, Outcome(restored={"checkpoint": record.checkpoints[0]}, gpus=4))
    assert read("saved_seconds_total") == 100 + 300
    assert read("saved_gpu_seconds_total") == (100 + 300) * 8
    assert read("lost_seconds_total") == 10 + 5 + 20


def test_each_part_counts_its_own_bytes_and_one_the_deadline(tally, read):
    whole = {"written_bytes": 30, "reason": "deadline"}
    for part, written in enumerate((10, 20)):
        run = Run(evicted_by=time.monotonic() + 600, request={"group": {"index": part}})
        outcome = Outcome(checkpoint=whole, own_part={"written_bytes": written})
        outcome.ending = ReleaseResponse.ENDING_STOPPED
        tally.operated(run, outcome)
        tally.ended(run, "stopped")
    assert read("written_bytes_total") == 30
    assert read("deadline_margin_seconds_count") == read("runs_total") == 1


@pytest.mark.parametrize(
    ("run", "ending", "missed"),
    [
        (Run(had_notice=True), "interrupted", 1),
        (Run(had_notice=True), "wrecked", 1),
        (Run(deadline=0.001), "interrupted", 1),
        (Run(imposed_deadline=0.001), "interrupted", 1),
        (Run(had_notice=True), "exited", 0),
        (Run(deadline=1e12), "interrupted", 0),
        (Run(), "interrupted", 0),
        (
            Run(deadline=0.001, request={"description": {"scheduling": {"notify_signal": 10}}}),
            "interrupted",
            0,
        ),
    ],
)
def test_what_is_a_miss(tally, read, run, ending, missed):
    tally.ended(run, ending)
    assert read("deadline_misses_total") == missed


def test_unknown_words_make_no_series(tally, read):
    tally.operated(Run(), Outcome(checkpoint={"reason": "lunch"}))
    tally.operated(Run(), Outcome(problem={"cause": "lunch"}))
    assert read("checkpoint_seconds_count", reason="other") == 1
    assert read("failures_total", operation="restore", cause="INTERNAL") == 1
