"""Object stores: who may use which, and jobs that live in one."""

import json
import threading

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from reprise_agent.image.keys import RootKey
from reprise_agent.linux.credentials import User
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.store import bucket as backend
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import read_whole
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.pacing_pb2 import Lease
from testbed import wait_until
from tests.desk import PATIENCE, stages
from tests.pacing.hoarding import assert_continues, hoarder
from tests.storage.s3 import list_bucket
from tests.storage.scene import (
    MIB,
    Altered,
    Scene,
    checkpoint,
    noise,
    refused,
    with_each_server,
    with_s3,
)


@pytest.fixture
def buckets(tmp_path):
    return tmp_path / "buckets.toml"


def opened(url, buckets):
    """Opening sends nothing."""
    return open_store(url, User.current(), buckets)


@pytest.mark.parametrize("url", ["s3://other", "s3://b", "s3://b/p/1000", "s3://b/pp", "gs://b/p"])
def test_only_listed_buckets_are_opened(buckets, url):
    with refused(Cause.PERMISSION_DENIED, url, buckets):
        opened(url, buckets)
    list_bucket(buckets, "s3://b/p/", access_key_id="a", secret_access_key="b")
    assert opened("s3://b/p", buckets).location == "s3://b/p"
    with refused(Cause.PERMISSION_DENIED, url, "one of s3://b/p"):
        opened(url, buckets)


@pytest.mark.parametrize(
    ("url", "entry"),
    [
        ("s3://b", {}),
        ("s3://b", {"access_key_id": "half"}),
        ("s3://b", {"ambient_credentials": "false"}),
        ("gs://b", {}),
        ("az://b", {"account_name": "a", "client_id": "half"}),
    ],
)
def test_a_bucket_without_credentials_is_refused_before_any_client_exists(
    buckets, monkeypatch, url, entry
):
    monkeypatch.delattr(backend, "BucketStore")
    list_bucket(buckets, url, **entry)
    with refused(Cause.INVALID_ARGUMENT, "no credentials", "ambient_credentials"):
        opened(url, buckets)


def test_the_documented_entries_for_other_clouds_make_clients(buckets):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"private_key": key.decode(), "private_key_id": "1", "client_email": "a@b.invalid"}
    list_bucket(buckets, "gs://b/p", service_account_key=json.dumps(account))
    list_bucket(buckets, "az://b/p", account_name="a", account_key="c2VjcmV0")
    assert [opened(url, buckets).location for url in ("gs://b/p", "az://b/p")]


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ('["s3://b"]\nsecret_access_key = hush', "line 2"),
        ('secret_access_key = "hush"', "outside any table"),
        ('["s3://b"]\naccess_key_id = 1\nsecret_access_key = "hush"', "access_key_id"),
        ('["s3://b"]\naccess_key_id = ""\nsecret_access_key = "hush"', "empty"),
        ('["s3://b"]\naccess_key_id = "x1"\nsecret_access_key = "hush"\nregoin = "x"', "regoin"),
        ('["s3://b"]\naccess_key_id = "x\\n"\nsecret_access_key = "hush"', "line break"),
        ('["s3://b"]\naccess_key_id = "x"\nsecret_access_key = "hush "', "has a space"),
        ('["s3://b"]\nendpoint = "s3.invalid:9000"', "https://"),
        ('["s3://b"]\nendpoint = "https://s3.invalid "', "https://"),
        ('["s3://b"]\nendpoint = "http://s3.invalid"', "allow_http"),
    ],
)
def test_a_bad_list_is_explained_without_its_secrets(buckets, text, word):
    buckets.touch(0o600)
    buckets.write_text(text)
    with pytest.raises(RepriseError, match=word) as caught:
        opened("s3://b", buckets)
    assert "hush" not in str(caught.value)


def test_a_list_that_others_can_read_is_refused(buckets):
    list_bucket(buckets, "s3://b", access_key_id="a", secret_access_key="b")
    buckets.chmod(0o644)
    with refused(Cause.PERMISSION_DENIED, "chmod 600"):
        opened("s3://b", buckets)


@with_each_server
def test_wrong_credentials(server, buckets):
    url = server.enlist(buckets, server.relay.port, secret="d3Jvbmc=")
    store = opened(url, buckets)
    for operation in (lambda: store.list(""), lambda: store.put("u/a", [b"x"])):
        with refused(Cause.PERMISSION_DENIED, url, "credentials", buckets):
            operation()


@with_s3
@pytest.mark.parametrize("encrypt", [None, False])
def test_a_bucket_is_encrypted_unless_that_is_declined(tmp_path, bucket, encrypt):
    def put(store, key, buffers):
        sent.append(b"".join(map(bytes, buffers)))
        store.put(key, [sent[-1]])

    sent, token = [], noise(40)
    scene = Scene(tmp_path, root=bucket, wrap=lambda store: Altered(store, put=put))
    checkpoint(scene.claim(encrypt=encrypt), pages=token)
    assert (token in b"".join(sent)) == (encrypt is False)
    assert scene.contents(1) == {"pages": token}


@with_s3
@pytest.mark.faults
@pytest.mark.parametrize("reply", [None, (400, "RequestTimeout"), (503, "SlowDown")])
def test_a_request_that_stalls_or_times_out_is_repeated(cloud, buckets, monkeypatch, reply):
    if reply is None:
        monkeypatch.setattr(backend, "FIRST_TRY_SECONDS", 0.5)
    relay, room = cloud.s3.relay, memoryview(bytearray(4))
    store = opened(cloud.s3.enlist(buckets, relay.port), buckets)

    def create():
        """A busy server may outlast so short a time-out too. The next try then finds the object."""
        won = store.create("u/b", b"x")
        assert won or reply is None
        return read_whole(store, "u/b", 9)

    for operation, result in (
        (lambda: store.put("u/a", [b"data"]), None),
        (create, b"x"),
        (lambda: store.get("u/a", 0, room), 4),
        (lambda: store.delete("u/b"), None),
        (lambda: store.list("u/"), ["a"]),
    ):
        relay.replies[:] = [reply]
        assert (operation(), relay.replies) == (result, [])
    assert room == b"data"


@with_s3
@pytest.mark.faults
def test_a_conflict_is_not_taken_for_a_winner(cloud, buckets):
    store = opened(cloud.s3.enlist(buckets, cloud.s3.relay.port), buckets)
    cloud.s3.relay.replies[:] = [(409, "ConditionalRequestConflict")]
    assert store.create("u/a", b"x")
    assert not cloud.s3.relay.replies
    assert not store.create("u/a", b"y")


@with_s3
@pytest.mark.faults
def test_a_server_that_restarts_in_mid_upload(cloud, tmp_path, bucket):
    def put(store, key, buffers):
        def interrupted():
            yield from buffers
            if "/packs/" in key and first.acquire(blocking=False):
                cloud.s3.kill()
                killed.set()

        store.put(key, interrupted())

    first, killed, data = threading.Lock(), threading.Event(), noise(70 * MIB)
    restart = threading.Thread(target=lambda: killed.wait() and cloud.s3.start(), daemon=True)
    restart.start()
    scene = Scene(tmp_path, root=bucket, wrap=lambda store: Altered(store, put=put))
    with scene.claim().new_checkpoint() as writer:
        writer.add_bytes("pages", data)
        writer.commit(Part(), "test")
    assert killed.is_set()
    restart.join()
    assert scene.contents(1) == {"pages": data}


@with_each_server
@pytest.mark.faults
@pytest.mark.parametrize("record", [1, 2, 3], ids=["claim", "begin", "commit"])
def test_a_record_whose_answer_is_lost_counts_once(server, tmp_path, buckets, record):
    def create(store, key, data):
        if key.endswith(f"/records/{record}"):
            server.relay.lose_next_reply.set()
        return store.create(key, data)

    url = server.enlist(buckets, server.relay.port)
    scene = Scene(tmp_path, root=url, wrap=lambda store: Altered(store, create=create))
    sequence = checkpoint(scene.claim(), pages=b"once")
    assert not server.relay.lose_next_reply.is_set()
    assert (scene.sequences(), scene.contents(sequence)) == ([sequence], {"pages": b"once"})


@with_each_server
def test_a_job_continues_from_a_bucket_that_the_site_lists(cloud, server, new_desk):
    desk, command = new_desk(cloud.hosts["a"]), stages(3, 8)
    refusal = desk.refused("run", "--store", "s3://bucket/unlisted", "--", "true")
    assert "not listed" in refusal
    store = ("--store", server.enlist(cloud.config / "buckets.toml"))
    running = desk.start(command, *store).wait_for("stage 0")
    desk.checkpoint()
    running.evict()
    assert [c["ok"] for c in desk.json("verify", desk.name, *store)["checkpoints"]] == [True] * 2
    other = new_desk(cloud.hosts["a"], "bob")
    assert "only root" in desk.refused("calibrate", desk.name, *store)
    assert desk.name not in other.reprise("ls", *store).stdout
    assert server.secret not in desk.finish(command, *store).said + refusal
    desk.assert_continued(command)
    desk.reprise("rm", desk.name, *store)
    assert desk.name not in desk.reprise("ls", *store).stdout


@with_s3
@pytest.mark.slow
def test_two_agents_share_a_buckets_budget_through_leases(cloud, buckets, new_desk):
    """Shortest first, first come or equal shares would all finish the periodic one sooner."""
    url = cloud.s3.enlist(cloud.config / "buckets.toml")
    store = opened(cloud.s3.enlist(buckets, cloud.s3.relay.port, url=url), buckets)
    lease_table = LeaseTable(store, RootKey.load(cloud.config / "site.key").leasing, 0)
    flags = ["--store", url, "--store-bandwidth", "6MB/s"]
    alice, bob = new_desk(cloud.hosts["a"]), new_desk(cloud.hosts["b"], "bob")
    evicted = alice.start(hoarder(36), *flags, "--grace", "10m").wait_for("ready")
    periodic = bob.start(hoarder(30), *flags, "--every", "4s").wait_for("ready")
    (lease,) = wait_until(lambda: lease_table.look().others, PATIENCE, "the periodic one's lease")
    assert (lease.need, lease.owner) == (Lease.NEED_ROUTINE, bob.folder.stat().st_uid)
    evicted.evict()
    periodic.evict()
    alices, bobs = (d.json("show", d.name, "--store", url)["checkpoints"] for d in (alice, bob))
    assert alices[-1]["created"] < bobs[-1]["created"]
    wait_until(lambda: all(name.endswith("/") for name in store.list("")), PATIENCE, "no lease")
    assert_continues(alice, hoarder(36), "--store", url, "--store-bandwidth", "40MB/s")
