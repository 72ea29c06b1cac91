"""The share function by itself, then whole crowds of writers."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.shares import shares
from reprise_proto.v1.pacing_pb2 import Lease, PacingPolicy, PacingSite
from tests.pacing.crowd import BUDGET, Crowd, Writer

rates = st.integers(1, 200).map(lambda n: n * 1e6)
leases = st.lists(
    st.builds(
        Lease,
        id=st.integers(0, 1000),
        owner=st.integers(1, 4),
        stamp=st.integers(0, 3),
        lifetime=st.just(5),
        need=st.integers(Lease.NEED_DEADLINE, Lease.NEED_BOOKED),
        bytes_left=st.integers(1, 10**10),
        deadline=st.integers(-5, 60),
        cap=rates,
        appetite=rates,
        claim=rates,
        starved=st.booleans(),
    ),
    unique_by=lambda lease: lease.id,
    max_size=12,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(leases)
def test_the_budget_is_never_exceeded_and_never_idle_while_anyone_waits(leases):
    split = shares(leases, BUDGET, 3)
    writers = [lease for lease in leases if lease.need != Lease.NEED_BOOKED]
    total = sum(share.rate for share in split.values())
    assert split.keys() == {lease.id for lease in writers}
    assert total <= BUDGET * 1.000001
    assert total >= min(BUDGET, sum(min(w.cap, w.appetite) for w in writers)) * 0.999999
    assert all(0 < split[lease.id].rate <= lease.cap * 1.000001 for lease in writers)
    for key, share in shares(leases[::-1], BUDGET, 3).items():
        assert share.rate == pytest.approx(split[key].rate)


def storm(seed, skew=0.0):
    """Deadlines that earliest-first meets at 85% of the budget, with nothing to spare."""
    dice = random.Random(seed)
    sizes = [300e6, *(dice.uniform(30e6, 300e6) for _ in range(15))]
    return [
        Writer(
            size,
            total / (0.85 * BUDGET),
            start=dice.uniform(0, 0.15),
            owner=dice.randrange(3),
            skew=dice.uniform(-skew, skew),
        )
        for size, total in zip(sizes, itertools.accumulate(sizes), strict=True)
    ]


@pytest.mark.parametrize("skew", [0, 3, 86400])
@pytest.mark.parametrize("seed", range(4))
def test_a_storm_meets_every_deadline_within_the_budget_whatever_the_clocks_say(seed, skew):
    writers = storm(seed, skew)
    crowd = Crowd().run(*writers)
    assert all(writer.in_time for writer in writers)
    assert crowd.peak <= 1.1
    assert crowd.used >= 0.9
    assert not crowd.names


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_latecomer_with_a_wrong_clock_takes_its_true_place(skew):
    first, urgent = Writer(1e9, 14), Writer(200e6, 6, start=3, skew=skew)
    relaxed = Writer(500e6, 30, start=2, skew=-skew)
    crowd = Crowd().run(first, urgent, relaxed)
    assert urgent.end < 6 < first.end < 14 < relaxed.end
    assert crowd.peak <= 1.1


@pytest.mark.parametrize("estimate", [0.3, 0.9, 1.5])
def test_sizes_that_were_misjudged_neither_break_the_budget_nor_waste_it(estimate):
    writers = [Writer(200e6, 40 + n, estimate=estimate) for n in range(10)]
    crowd = Crowd().run(*writers)
    assert crowd.peak <= 1.1
    assert crowd.used >= 0.9


def test_a_periodic_checkpoint_yields_to_a_restore_and_both_to_an_eviction():
    periodic = Writer(300e6, need=Lease.NEED_ROUTINE)
    restore = Writer(400e6, start=1, need=Lease.NEED_AWAITED)
    eviction = Writer(500e6, 8, start=2)
    Crowd().run(periodic, restore, eviction)
    assert eviction.end < 8 < restore.end < periodic.end


def test_an_attempt_that_cannot_finish_takes_only_what_is_spare():
    hopeless, possible = Writer(40e9, 15), Writer(1.7e9, 20)
    crowd = Crowd().run(hopeless, possible, until=25)
    assert possible.in_time
    assert crowd.used > 0.95


def test_when_not_all_can_be_saved_the_others_are():
    """Plain earliest-first would save only the first."""
    writers = [Writer(900e6, 10), *(Writer(200e6, 10.5, owner=n) for n in range(2, 6))]
    Crowd().run(*writers)
    assert [writer.in_time for writer in writers] == [False, True, True, True, True]


def test_what_a_slow_node_cannot_use_goes_to_the_next():
    slow, fast = Writer(200e6, 11, speed=20e6), Writer(800e6, 12)
    crowd = Crowd().run(slow, fast)
    assert slow.in_time
    assert fast.in_time
    assert crowd.peak <= 1.1


@pytest.mark.parametrize("seconds", [1, 4, 18])
def test_one_users_endless_urgent_deadlines_do_not_cost_another_theirs(seconds):
    honest = Writer(800e6, 20, start=0.5, owner=2)
    starts = range(0, 40, seconds)
    false = [Writer(0.88 * BUDGET * seconds, at + seconds, start=at) for at in starts]
    Crowd().run(honest, *false, until=21)
    assert honest.in_time


def test_a_periodic_checkpoint_is_not_put_off_for_ever():
    periodic = Writer(6e9, need=Lease.NEED_ROUTINE, owner=2)
    Crowd().run(periodic, Writer(80e9, 1000), until=560)
    assert periodic.end < 560


def test_a_dead_nodes_lease_expires_and_is_swept_by_its_owner_alone():
    dead, next_one = Writer(1e9, 18, dies=1), Writer(100e6, 20)
    crowd = Crowd().run(dead, next_one)
    assert 5 < next_one.end < 8
    crowd.now += 100
    crowd.run(later := Writer(100e6, crowd.now + 1.2, owner=2))
    assert later.in_time
    assert len(crowd.names) == 1
    assert not crowd.run(Writer(1e6, crowd.now + 1)).names


def test_users_with_keys_of_their_own_split_the_budget_evenly():
    writers = [Writer(1e9, 30, owner=n, key=bytes([n]) * 32) for n in range(3)]
    crowd = Crowd(one_key=False).run(*writers)
    assert all(27 < writer.end < 31 for writer in writers)
    del crowd.steps[:50]  # Until each has seen the others renew.
    assert crowd.peak <= 1.1


def test_a_job_cannot_raise_the_sites_budget_or_lower_it_for_others():
    site = PacingSite(store="/shared", store_bandwidth=100)

    def limits(store, **policy):
        budget = Budget.of(store, PacingPolicy(**policy), site)
        return budget.total, budget.cap

    assert limits("/shared/", store_bandwidth=500) == (100, 100)
    assert limits("/shared", store_bandwidth=20) == (100, 20)
    assert limits("/shared", max_bandwidth=30) == (100, 30)
    assert limits("/own", store_bandwidth=500) == (500, 500)
