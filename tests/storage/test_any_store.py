"""What every store and every wrapper of one must do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from reprise_agent.image.buffers import aligned_buffer
from reprise_agent.linux.credentials import User
from reprise_agent.pacing import Paced
from reprise_agent.store.directory import DirectoryStore
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import Missing, read_whole
from reprise_core.addresses import is_bucket
from reprise_proto.errors import Cause
from tests.storage.scene import MIB, SERVERS, noise, refused

STORES = {
    "directory": lambda root: DirectoryStore(root, User.current()),
    "watched": lambda root: open_store(root, User.current()),
    "paced": lambda root: Paced(open_store(root, User.current()), 1e6, sleep=lambda _: None),
}


@pytest.fixture(params=[*STORES, *SERVERS])
def store(request, tmp_path):
    if request.param in STORES:
        return STORES[request.param](str(tmp_path / "it's a\nstore"))
    server, buckets = request.getfixturevalue(request.param), tmp_path / "buckets.toml"
    return open_store(server.enlist(buckets, server.relay.port), User.current(), buckets)


def test_put_joins_buffers_of_any_alignment(store):
    aligned = aligned_buffer(8192)
    aligned[:] = noise(8192)
    buffers = [aligned, b"", aligned[1:4097], bytearray(b"odd"), aligned]
    store.put("u/a", buffers)
    assert read_whole(store, "u/a", MIB) == b"".join(buffers)


def test_put_is_done_with_a_buffer_when_it_asks_for_the_next(store):
    buffer = bytearray(1)

    def reused():
        for buffer[0] in b"abc":
            yield buffer

    store.put("u/a", reused())
    assert read_whole(store, "u/a", 3) == b"abc"


def test_put_is_whole_or_invisible(store):
    def failing():
        yield b"half"
        assert read_whole(store, "u/a", 9) == b"old"
        raise ZeroDivisionError

    store.put("u/a", [b"old"])
    with pytest.raises(ZeroDivisionError):
        store.put("u/a", failing())
    assert store.list("u/") == ["a"]
    store.put("u/a", [])
    assert read_whole(store, "u/a", 9) == b""


def test_one_of_racing_creators_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.create("u/new/a", bytes([n])), range(8)))
    assert won.count(True) == 1
    assert read_whole(store, "u/new/a", 1) == bytes([won.index(True)])
    assert store.list("u/new/") == ["a"]


@pytest.mark.parametrize("offset", [0, 1, 4096, 199_999, 200_000, 409_600])
@pytest.mark.parametrize("length", [1, 4096, 5000, MIB])
def test_ranged_get(store, offset, length):
    data, into = noise(200_000), aligned_buffer(length)
    store.put("u/a", [data])
    assert into[: store.get("u/a", offset, into)] == data[offset : offset + length]


def test_an_absent_object(store):
    with pytest.raises(Missing):
        read_whole(store, "u/a", 1)
    assert store.list("u/") == []
    store.delete("u/a")


def test_list_and_delete(store):
    for key in ("u/b", "u/a", "u/c/d"):
        store.put(key, [b"x"])
    store.delete("u/c/")
    assert (store.list(""), store.list("u/")) == (["u/"], ["a", "b", "c/"])
    for key in ("u/a", "u/c/d", "u/c/"):
        store.delete(key)
    lingers = ["c/"] * is_bucket(store.location)  # Some servers tidy folders away later.
    assert store.list("u/") in (["b"], ["b", *lingers])


def test_empty_objects_at_the_root_and_names_as_they_are(store):
    names = ["%2E", "a%20b", "a%2Fb", "a+b~", "a.b"]
    for name in names:
        assert store.create(name, b"")
        store.put(f"u/{name}/x", [name.encode()])
    assert store.list("") == [*names, "u/"]
    assert store.list("u/") == [f"{name}/" for name in names]
    for name in names:
        assert store.list(f"u/{name}/") == ["x"]
        assert read_whole(store, name, 9) + read_whole(store, f"u/{name}/x", 9) == name.encode()


@pytest.mark.slow
def test_a_listing_longer_than_a_page(store):
    names = [f"{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: store.put(f"u/{name}", []), names))
    assert store.list("u/") == names


@pytest.mark.parametrize("size", [10, 16_000, 100_000])
def test_whole_reads_are_bounded(store, size):
    store.put("u/a", [bytes(size)])
    assert len(read_whole(store, "u/a", size)) == size
    with refused(Cause.DATA_LOSS, "u/a", "larger"):
        read_whole(store, "u/a", size - 1)


@pytest.mark.parametrize("key", ["../a", "u/../../a", "/a", "u//a", "u/\0"])
def test_keys_stay_inside(store, key):
    with refused(Cause.INVALID_ARGUMENT):
        store.put(key, [b"x"])
