"""A store with one user's jobs, and the steps that most tests take in it."""

import multiprocessing
import os
import random
from array import array
from contextlib import contextmanager

import pytest
from hypothesis import settings

from reprise_agent.history import Catalog
from reprise_agent.image.keys import RootKey
from reprise_agent.linux.credentials import User
from reprise_agent.store.location import open_store
from reprise_proto.errors import RepriseError
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.record_pb2 import JobDescription
from reprise_proto.v1.storage_pb2 import StoragePolicy

MIB = 1 << 20
JOB = JobDescription(command=[b"python", b"train\xff.py"], directory=b"/home/a", identity="i")
ALICE, BOB = User(61001, 61001, ()), User(61002, 61002, ())

quick = settings(derandomize=True, database=None, deadline=None, max_examples=25)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
with_s3 = pytest.mark.xdist_group("s3")
SERVERS = [pytest.param("s3", marks=with_s3), pytest.param("az", marks=[with_s3, pytest.mark.slow])]
with_each_server = pytest.mark.parametrize("server", SERVERS, indirect=True)
forking = multiprocessing.get_context("fork")


class Scene:
    def __init__(self, folder, owner=None, wrap=lambda store: store, root=None):
        self.owner = owner or User.current()
        self.root = root or folder / "store"
        self.key = RootKey.create(folder / "key")
        self.store = wrap(open_store(str(self.root), self.owner, folder / "buckets.toml"))
        self.catalog = Catalog(self.store, self.key, self.owner.uid)
        self.said = []

    def folder(self, name="job"):
        return self.root / str(self.owner.uid) / name

    def files(self, place, name="job"):
        return sorted(self.folder(name).glob(f"{place}/*"))

    def record(self, name="job"):
        return self.catalog.open(name).read(self.said.append)

    def sequences(self, name="job"):
        return [checkpoint.sequence for checkpoint in self.record(name).checkpoints]

    def claim(self, name="job", node="n1", heartbeat=30, keep=True, keep_last=None, **policy):
        """Takes over without waiting."""
        history = self.catalog.open_or_create(name)
        return history.claim(
            history.read(self.said.append),
            JOB,
            node,
            heartbeat,
            keep,
            StoragePolicy(keep=keep_last, **policy),
        )

    def reader(self, sequence, name="job"):
        return self.catalog.open(name).open_checkpoint(sequence)

    def contents(self, sequence, name="job"):
        with self.reader(sequence, name) as reader:
            return {stream: reader.read_bytes(stream) for stream in reader.names()}


class Altered:
    """A store with some operations replaced. Each replacement gets the real store first."""

    def __init__(self, store, **operations):
        self._store, self._operations = store, operations

    def __getattr__(self, name):
        if name in self._operations:
            return lambda *args: self._operations[name](self._store, *args)
        return getattr(self._store, name)


def checkpoint(claim, **streams):
    with claim.new_checkpoint() as writer:
        for name, data in (streams or {"pages": b"some pages"}).items():
            writer.add_bytes(name, data)
        return writer.commit(Part(), "test").sequence


def piped(writer, name):
    """The write end of a new stream."""
    read_end, write_end = os.pipe()
    writer.add_stream(name, read_end)
    return open(write_end, "wb", buffering=0)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def floats(size, seed=0):
    """Like a tensor of float32 weights."""
    chance = random.Random(seed)
    return array("f", (chance.gauss(0, 0.02) for _ in range(size // 4))).tobytes()


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@contextmanager
def refused(cause, *words):
    with pytest.raises(RepriseError) as caught:
        yield
    assert caught.value.cause is cause, caught.value
    for word in words:
        assert str(word) in str(caught.value)


def in_child(work):
    """The exit code of `work` in a process of its own."""
    child = forking.Process(target=work, daemon=True)
    child.start()
    child.join()
    return child.exitcode
