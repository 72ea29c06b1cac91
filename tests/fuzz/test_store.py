"""What is read from a store, whose files its user can write."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_agent.group.mailbox import Mailbox
from reprise_agent.history import records
from reprise_agent.image.manifest import load_manifest, manifest_path
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_proto.v1.group_pb2 import GroupNote, Membership
from reprise_proto.v1.pacing_pb2 import Lease
from tests.fuzz.inputs import examples, mutated, result_or_refusal
from tests.storage.scene import Scene, checkpoint, noise

STREAMS = {"pages": noise(70_000), "zeros": bytes(9000), "small": b"text"}


class Job(Scene):
    """With one file of every kind."""

    def __init__(self, folder):
        super().__init__(folder)
        self.held = self.claim()
        checkpoint(self.held, **STREAMS)
        self.history = self.catalog.open("job")
        self.request = self.history.request_checkpoint(stop=False)
        self.held.answer(self.request, 1)
        self.notes = Mailbox(self.history.folder, self.held.id, Membership(count=2))
        self.notes.post("joined", GroupNote(what="well"))

    def read_all(self):
        """Returns the streams, if they can be read."""
        for read in (
            lambda: self.history.is_live(self.record()),
            lambda: self.history.known_damage(self.record().checkpoints),
            lambda: self.history.request_outcome(self.request),
            lambda: (self.notes.look(), self.notes.trouble("joined", 0)),
        ):
            with result_or_refusal():
                read()
        with result_or_refusal():
            return self.contents(1)
        return None

    @contextlib.contextmanager
    def put_back(self, path):
        data = path.read_bytes()
        try:
            yield data
        finally:
            path.write_bytes(data)


class Sealed:
    """Any bytes, in the place of a message."""

    def __init__(self, data):
        self.SerializeToString = lambda: data


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize(
    "pattern", ["key", "heartbeat", "records/*", "checkpoints/*", "packs/*-*", "[rg][er][qo]*/*"]
)
@examples(25)
@given(st.data())
def test_an_edited_file_gives_the_right_bytes_or_a_refusal(job, pattern, data):
    paths = [path for path in sorted(job.folder().glob(pattern)) if path.suffix != ".damaged"]
    with job.put_back(path := data.draw(st.sampled_from(paths[-1:] + paths[:1]))) as whole:
        path.write_bytes(data.draw(mutated(whole)))
        assert job.read_all() in (STREAMS, None)


@pytest.mark.parametrize("name", [manifest_path(1), f"{records.RECORDS}3"])
@examples(60)
@given(st.data())
def test_a_message_that_is_authentic_but_malformed(job, name, data):
    folder = job.history.folder
    message = load_manifest(folder, 1) if name == manifest_path(1) else job.record()
    with job.put_back(job.folder() / name), result_or_refusal():
        folder.put(name, Sealed(data.draw(mutated(message.SerializeToString()))))
        assert isinstance(folder.get(name, type(message), 1 << 20), type(message))


@examples(100)
@given(st.data())
def test_any_names_in_a_listing(job, data):
    published = []

    class Listing:
        put = staticmethod(lambda key, _: published.append(key))
        list = staticmethod(lambda _: [name])

    LeaseTable(Listing, job.key.leasing, 1).publish(lease := Lease(lifetime=60))
    edit = data.draw(mutated(b"AAAA", b"")).decode(errors="surrogateescape")[:100]
    at = data.draw(st.integers(0, 100))
    name = published[0][:at] + edit + published[0][at + data.draw(st.integers(0, 2)) :]
    assert LeaseTable(Listing, job.key.leasing, 2).look().others in ([], [lease])
