"""The edits made to CRIU's images, as values."""

import ipaddress
import itertools
import os
import socket
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_agent.criu import connections
from reprise_agent.criu.addresses import readdress
from reprise_agent.criu.bulk import Window, placed
from reprise_agent.criu.images import Edited, Image
from reprise_agent.criu.limits import renewed
from reprise_agent.criu.orphans import give_own_sessions
from reprise_agent.criu.tree import spare_pid
from reprise_agent.image.chunks import Chunk
from reprise_agent.image.cutting import PAGE
from reprise_agent.supplement.eventfds import counts_one_by_one
from reprise_proto.v1.criu_pb2 import File, Ghost, Inet, Pages, Process, TcpStream

seeded = settings(derandomize=True, max_examples=100, deadline=None)
MAGIC = b"12345678"
HOST = int.from_bytes(socket.inet_aton("10.0.0.1"), "little")


def tcp(inode, own, peer):
    ends = {"source": [HOST], "target": [HOST], "source_port": own, "target_port": peer}
    return File(inet=Inet(inode=inode, protocol=socket.IPPROTO_TCP, state=1, **ends))


def pair(data, start, read, received, acknowledged):
    """Socket 1 has written `data` to socket 2. The counts are from its first byte."""

    def at(count):
        return (start + count) % 2**32

    sender = TcpStream(out_length=len(data) - acknowledged, out_end=at(len(data)))
    receiver = TcpStream(in_length=received - read, in_end=at(received))
    return {
        "tcp-stream-1.img": bytes(Image(MAGIC, [sender], data[acknowledged:])),
        "tcp-stream-2.img": bytes(Image(MAGIC, [receiver], data[read:received])),
    }


@seeded
@given(st.binary(max_size=50), st.sampled_from([0, 2**32 - 9]), st.data())
def test_each_byte_in_flight_is_received_once(data, start, draw):
    received = draw.draw(st.integers(0, len(data)))
    read, acknowledged = (draw.draw(st.integers(0, received)) for _ in range(2))
    images = pair(data, start, read, received, acknowledged)
    connections.settle_tcp([tcp(1, 5, 6), tcp(2, 6, 5)], images, set())
    sender, receiver = (Image.parse(image, TcpStream, most=1) for image in images.values())
    assert (sender.rest, sender.entries[0].out_length) == (b"", 0)
    assert (receiver.rest, receiver.entries[0].in_length) == (data[read:], len(data) - read)


def test_bytes_that_moved_between_the_two_dumps_spoil_the_try():
    images = pair(b"abcdef", 0, read=0, received=2, acknowledged=4)
    with pytest.raises(connections.Unsettled):
        connections.settle_tcp([tcp(1, 5, 6), tcp(2, 6, 5)], images, set())


@pytest.mark.parametrize(("local", "lingering"), [(True, False), (True, True), (False, False)])
def test_both_ends_move_together_and_only_if_they_must(local, lingering):
    files, spare = [tcp(1, 5, 6), tcp(2, 6, 5)], ipaddress.IPv4Address("127.1.2.3")
    in_use = {connections.ends(files[0].inet)} if lingering else set()
    readdress(files, lambda address: local or address.is_loopback, in_use, spare)
    expected = "10.0.0.1" if local and not lingering else "127.1.2.3"
    assert {str(end[0]) for file in files for end in connections.ends(file.inet)} == {expected}


@seeded
@given(st.integers(1, 40))
def test_a_first_message_is_edited_wherever_the_chunks_are_cut(size):
    data = bytes(Image(MAGIC, [Ghost(uid=1)], b"contents" * 9))

    class Chunks:
        def read(self, name):
            return (memoryview(data)[at : at + size] for at in range(0, len(data), size))

    image = Edited(Chunks())
    image.edit_first("ghost", Ghost, lambda ghost: setattr(ghost, "uid", 70000))
    edited = b"".join(image.read("ghost-1"))
    assert edited == bytes(Image(MAGIC, [Ghost(uid=70000)], b"contents" * 9))


def test_only_orphans_of_another_session_get_their_own():
    rows = [(1, 0, 1, 1), (2, 1, 2, 1), (5, 1, 4, 4), (6, 5, 4, 4), (7, 5, 7, 4), (8, 1, 8, 8)]
    tree = [Process(pid=p, parent=parent, group=g, session=s) for p, parent, g, s in rows]
    give_own_sessions(tree)
    assert [(p.group, p.session) for p in tree] == [(1, 1), (2, 1), (5, 5), (5, 5), (7, 5), (8, 8)]


@seeded
@given(st.sets(st.integers(1, 5000), max_size=30))
def test_criu_gets_ids_that_the_job_does_not_need(taken):
    start = spare_pid(taken)
    assert not taken & set(range(start + 1, start + 500))


@pytest.mark.parametrize(
    ("own", "expected"),
    [((10, 100), (20, 50)), ((5, 100), (5, 50)), ((100, 100), (50, 50)), ((10, 15), (15, 15))],
)
def test_a_limit_follows_the_allocation_unless_the_job_chose_it(own, expected):
    assert renewed(own, (10, 100), (20, 50)) == expected


@pytest.mark.parametrize("count", [0, 1, 2, 117])
@pytest.mark.parametrize("mode", [0, os.EFD_SEMAPHORE])
def test_an_eventfds_mode_is_learnt_without_changing_its_count(count, mode):
    with open(os.eventfd(count, mode | os.EFD_NONBLOCK)) as counter:
        assert counts_one_by_one(counter.fileno()) == bool(mode)
        told = Path(f"/proc/self/fdinfo/{counter.fileno()}").read_text()
    assert int(told.partition("eventfd-count:")[2].split()[0], 16) == count


@seeded
@given(st.data())
def test_each_page_is_either_criu_s_or_has_one_target(draw):
    pages = sorted(draw.draw(st.sets(st.integers(0, 80), min_size=1)))
    runs = [Pages(address=page * PAGE, count=1) for page in pages]
    edges = sorted(draw.draw(st.sets(st.integers(0, 81))))
    windows = [
        Window(a * PAGE, b * PAGE, 7, PAGE) for a, b in zip(edges[::2], edges[1::2], strict=False)
    ]
    cuts = sorted({0, len(pages), *draw.draw(st.sets(st.integers(0, len(pages))))})
    chunks = [Chunk.zeros((b - a) * PAGE) for a, b in itertools.pairwise(cuts)]
    covered = []
    for chunk, spans, targets in placed(chunks, runs, windows):
        own = [at for start, size in spans for at in range(start, start + size, PAGE)]
        assert len(own) * PAGE == chunk.length
        is_inside = all(any(w.start <= at < w.end for w in windows) for at in own)
        assert [target.address - PAGE for target in targets] == (own if is_inside else [])
        covered += own
    assert covered == [page * PAGE for page in pages]
