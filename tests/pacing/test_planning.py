"""The planner's decisions, from values."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_agent.planning import bookings
from reprise_agent.planning.cost_history import CostHistory
from reprise_agent.planning.forecaster import Forecaster
from reprise_core import timing
from reprise_core.options.pacing import PacingOptions
from reprise_core.timing import Booking, Deadline
from reprise_proto.v1.image_pb2 import Phase
from reprise_proto.v1.record_pb2 import CheckpointSummary
from tests.pacing.crowd import Crowd, Writer

GB = 10**9


class Job:
    """A forecaster that is told of checkpoints a minute apart."""

    def __init__(self, folder, uid=1, cap=math.inf):
        self.forecaster = Forecaster(CostHistory.of(folder, uid, "/store"), cap)
        self.now = 1e9

    def took(self, size, written, held=0.0, **phases):
        self.next(size)
        self.now += 60
        summary = CheckpointSummary(logical_bytes=int(size), written_bytes=int(written))
        summary.phases.extend(Phase(name=name, seconds=s) for name, s in phases.items())
        self.learn(summary, held)
        return self

    def learn(self, summary, held=0.0):
        self.forecaster.learn_change(summary, self.now)
        self.forecaster.learn_speeds(summary, held)

    def next(self, size, after=60):
        return self.forecaster.forecast(int(size), self.now + after)


def test_a_stores_speed_is_learnt_for_the_same_users_next_job(tmp_path):
    unmeasured = Job(tmp_path).next(2 * GB)
    Job(tmp_path).took(GB, GB, dump=20)
    assert not unmeasured.measured
    assert Job(tmp_path).next(2 * GB).likely.transfer == pytest.approx(40)
    assert Job(tmp_path, uid=2).next(2 * GB).likely == unmeasured.likely


def test_a_store_that_slows_down_is_believed_at_once_and_forgiven_later(tmp_path):
    job = Job(tmp_path).took(GB, GB, dump=2).took(GB, GB, dump=30)
    assert job.next(GB).likely.seconds == pytest.approx(30)
    for _ in range(3):
        job.took(GB, GB, dump=2)
    assert job.next(GB).likely.seconds == pytest.approx(3)


def test_waiting_for_a_turn_is_not_taken_for_a_slow_store(tmp_path):
    job = Job(tmp_path).took(GB, GB, dump=2).took(GB, GB, held=90, dump=92)
    assert job.next(GB).likely.seconds == pytest.approx(3)


def test_only_what_changes_or_is_new_is_expected_to_be_written(tmp_path):
    job = Job(tmp_path, cap=100e6).took(10 * GB, 10 * GB, held=90, dump=100)
    assert job.next(10 * GB).likely.bytes == 10 * GB
    job.took(10 * GB, GB / 2, dump=10)
    soon = job.next(10 * GB)
    assert (soon.likely.bytes, soon.likely.transfer) == (GB / 2, pytest.approx(10))
    assert soon.likely.seconds < soon.cautious.seconds < 100
    assert job.next(12 * GB).likely.bytes == 2.5 * GB
    assert job.next(10 * GB, after=240).likely.bytes == 2 * GB
    assert job.next(10 * GB, after=86400).likely.bytes == 10 * GB
    assert not soon.mostly_changes
    assert job.took(10 * GB, 9 * GB, dump=90).next(10 * GB).mostly_changes


def test_gpu_memory_is_copied_out_and_then_written(tmp_path):
    job = Job(tmp_path)
    job.forecaster.gpu_bytes = 9 * GB
    job.next(GB)
    phases = [Phase(name="gpu-checkpoint", seconds=18), Phase(name="dump", seconds=10)]
    summary = CheckpointSummary(logical_bytes=10 * GB, written_bytes=10 * GB, phases=phases)
    job.learn(summary)
    other = Job(tmp_path)
    other.forecaster.gpu_bytes = 18 * GB
    assert other.next(2 * GB).likely.seconds == pytest.approx(1 + 36 + 20)


def test_an_overlap_is_learnt_for_its_job_and_misleads_no_other(tmp_path):
    job, other = Job(tmp_path), Job(tmp_path)
    job.forecaster.gpu_bytes = other.forecaster.gpu_bytes = 9 * GB
    job.next(GB)
    phases = [Phase(name="gpu-checkpoint", seconds=19, overlapped_seconds=18)]
    phases.append(Phase(name="dump", seconds=2))
    summary = CheckpointSummary(logical_bytes=10 * GB, written_bytes=10 * GB, phases=phases)
    job.learn(summary)
    assert job.next(GB).likely.seconds == pytest.approx(1 + 1 + 20)
    assert other.next(GB).likely.seconds == pytest.approx(1 + 4.5 + 20)


def test_a_periodic_checkpoint_costs_its_freeze_and_not_its_upload(tmp_path):
    assert Job(tmp_path).took(GB, GB, dump=3, flush=50).next(GB).freeze == 3


def test_interruptions_shorten_the_time_between_failures_but_evictions_do_not(tmp_path):
    before = Job(tmp_path).next(GB).mtbf
    for reason in ("signal", "periodic", "deadline", "ahead", "periodic"):
        Job(tmp_path).forecaster.continued(CheckpointSummary(reason=reason))
    assert Job(tmp_path).next(GB).mtbf == pytest.approx(before / 4, rel=0.01)


def test_a_damaged_cost_history_is_an_empty_one(tmp_path):
    Job(tmp_path).took(GB, GB, dump=20)
    CostHistory.of(tmp_path, 1, "/store").path.write_bytes(b"\xff" * 9)
    assert not Job(tmp_path).next(GB).measured


@pytest.mark.parametrize(("cost", "mtbf"), [(1, 28800), (300, 86400), (300, 900), (60, 50)])
def test_dalys_interval_is_within_a_thousandth_of_the_best_run_time(cost, mtbf):
    def slowdown(interval):
        return mtbf * math.expm1((interval + cost) / mtbf) / interval

    best = min(slowdown(mtbf * n / 20000) for n in range(1, 20001))
    assert slowdown(timing.daly_interval(cost, mtbf)) <= best * 1.001


def test_the_start_leaves_the_grace_or_what_is_needed_and_a_quarter_to_the_job():
    assert timing.latest_start(Deadline(1000, 30, 0), 5) == 970
    assert timing.latest_start(Deadline(1000, 30, 0), 200) == 800
    assert timing.latest_start(Deadline(1000, 30, 0), 5000) == 250
    assert timing.latest_start(Deadline(40, 30, 0), 5) == 20
    assert timing.latest_start(Deadline(1000, 30, None), 5000) < 0


def test_a_grace_that_nobody_chose_counts_only_while_the_store_may_be_slow():
    assert timing.usual_lead(30, GB, measured=False) == 30
    assert timing.usual_lead(30, GB, measured=True) == 10
    assert timing.usual_lead(30, GB // 100, measured=False) == 10
    policies = [
        PacingOptions(**given).pacing_policy(scheduled=True, elapsed=0)
        for given in ({}, {"grace": "30s"})
    ]
    assert [policy.grace_is_default for policy in policies] == [True, False]


@pytest.mark.parametrize("key", ["max_bandwidth", "store_bandwidth"])
def test_a_bandwidth_whose_unit_was_forgotten_is_refused(key):
    for forgotten in (200, " 200 ", "1.5"):
        with pytest.raises(ValueError, match="add a unit"):
            PacingOptions(**{key: forgotten})
    meant = [getattr(PacingOptions(**{key: rate}), key) for rate in ("200B/s", "200M", 2e8)]
    assert meant == [200, 2e8, 2e8]


def test_an_upload_ahead_is_planned_only_if_it_is_worth_it_and_can_end_first():
    assert 800 < timing.pre_copy_start(0, 1000, 100, measured=True) <= 900
    assert timing.pre_copy_start(0, 1000, 100, measured=False) <= 500
    assert timing.pre_copy_start(0, 1000, 1, measured=True) == math.inf
    assert timing.pre_copy_start(0, 60, 100, measured=True) == math.inf


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.builds(Booking, st.integers(0, 300), st.integers(1, 60)), min_size=1, max_size=8)
)
def test_if_each_starts_when_it_is_told_earliest_first_meets_every_deadline(booked):
    starts = [
        own.deadline - timing.queue_seconds(own, booked[:n] + booked[n + 1 :])
        for n, own in enumerate(booked)
    ]
    # The condition for earliest-first: no interval holds more work than it is long.
    for start, end in itertools.product(starts, (booking.deadline for booking in booked)):
        inside = (
            b for b, s in zip(booked, starts, strict=True) if s >= start and b.deadline <= end
        )
        assert sum(booking.seconds for booking in inside) <= max(0, end - start)


def test_jobs_with_one_end_time_hear_of_each_other_and_all_make_it():
    crowd, size, end = Crowd(), 200 * 10**6, 60
    lease_tables = [crowd.lease_table(owner=n % 2, skew=1000 * n) for n in range(8)]
    bookings.exchange(crowd.lease_table(), crowd.budget, 0, end, 10**12, 10)  # It cannot finish.
    for _ in range(3):
        heard = [
            bookings.exchange(lease_table, crowd.budget, 0, end, size, 10)
            for lease_table in lease_tables
        ]
    leads = [timing.queue_seconds(own, others) for own, others in heard]
    assert all(16 < lead < 20 for lead in leads)
    writers = [Writer(size, end, start=end - lead) for lead in leads]
    crowd.run(*writers)
    assert all(writer.in_time for writer in writers)
