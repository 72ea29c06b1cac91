"""Leases in a real shared directory, and a writer that cannot reach them."""

import base64
import os
import tempfile
import threading

import pytest

from reprise_agent.linux.credentials import User
from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.leaseholder import Wish
from reprise_agent.pacing.paced import Paced
from reprise_agent.pacing.pacer import Pacer
from reprise_agent.store.location import open_store
from reprise_proto.errors import RepriseError
from reprise_proto.v1.pacing_pb2 import Lease
from testbed import wait_until
from tests.pacing.crowd import KEY, Crowd

ALICE, BOB = 61001, 61002


@pytest.fixture
def stores():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
        os.chmod(root, 0o1777)
        yield [open_store(root, User(uid, uid, ())) for uid in (ALICE, BOB)]


def lease():
    return Lease(need=Lease.NEED_DEADLINE, bytes_left=123456789, deadline=30, lifetime=600)


def test_one_users_lease_reaches_anothers_agent_but_not_that_user(stores):
    alices, bobs = stores
    lease_table = LeaseTable(alices, KEY, ALICE)
    lease_table.publish(lease())
    lease_table.publish(published := lease())
    assert LeaseTable(bobs, KEY, BOB).look().others == [published]

    (name,) = bobs.list("")
    sealed = base64.urlsafe_b64decode(name.split(".")[-1] + "==")
    assert Lease(bytes_left=123456789).SerializeToString() not in sealed
    assert LeaseTable(bobs, bytes(32), BOB).look().others == []
    with pytest.raises(RepriseError, match="no permission"):
        bobs.delete(name)
    lease_table.withdraw()
    assert bobs.list("") == []


def test_names_that_are_damaged_or_not_the_sites_count_for_nothing():
    crowd = Crowd()
    crowd.lease_table().publish(published := lease())
    (name,) = crowd.names
    reader = crowd.lease_table()
    reader.look()
    flipped = name[:30] + "AB"[name[30] == "A"] + name[31:]
    crowd.names |= {flipped, name[:20], name[:16], name + ".1f.part", "lease.", "lease.é\udcff"}
    crowd.names.add(name[:15] + "é")
    crowd.lease_table(key=bytes(32)).publish(lease())
    view = reader.look()
    assert view.others == [published]
    assert crowd.budget.beside(view.strangers) == crowd.budget.total


def test_an_old_lease_that_comes_back_stays_dead():
    crowd = Crowd()
    lease_table = crowd.lease_table()
    lease_table.publish(lease())
    old = set(crowd.names)
    lease_table.withdraw()
    crowd.now += 601
    reader = crowd.lease_table()
    reader.look()
    crowd.names |= old
    assert reader.look().others == []


class Troubled(Crowd):
    def __init__(self, hangs):
        super().__init__()
        self.mended, self._hangs = threading.Event(), hangs

    def list(self, folder):
        if self._hangs:
            self.mended.wait()
        if not self.mended.is_set():
            raise RepriseError("the store is away.")
        return super().list(folder)


@pytest.mark.parametrize("hangs", [False, True])
def test_without_leases_a_writer_goes_on_at_a_safe_rate_until_they_are_back(hangs):
    store, budget = Troubled(hangs), Budget(160e6, 160e6, 16, one_key=True)
    paced = Paced(store, budget.cap)
    wish = Wish(Lease.NEED_ROUTINE, 10**9)
    with Pacer(paced, LeaseTable(store, KEY, ALICE), budget, lambda: wish) as pacer:
        wait_until(lambda: pacer.wait == 0, 60, "it to give up on them")
        assert paced.rate == 10e6
        store.mended.set()
        wait_until(lambda: store.names and paced.rate != 10e6, 60, "a lease")
    assert not store.names


class Sluggish(Crowd):
    """Deletes nothing until it is told to."""

    def __init__(self):
        super().__init__()
        self.answers = threading.Event()

    def delete(self, name):
        self.answers.wait()
        super().delete(name)


def pace_until_published(store):
    budget, wish = Budget(160e6, 160e6, 16, one_key=True), Wish(Lease.NEED_ROUTINE, 10**9)
    with Pacer(Paced(store, budget.cap), LeaseTable(store, KEY, ALICE), budget, lambda: wish):
        wait_until(lambda: store.names, 60, "a lease")


def test_an_operation_does_not_end_before_a_slow_store_has_taken_its_lease_back():
    store = Sluggish()
    threading.Timer(2, store.answers.set).start()
    pace_until_published(store)
    assert not store.names


def test_an_operation_ends_although_the_withdrawal_hangs(monkeypatch):
    monkeypatch.setattr("reprise_agent.pacing.pacer._HUNG_SECONDS", 0.2)
    store = Sluggish()
    pace_until_published(store)
    assert store.names
    store.answers.set()
