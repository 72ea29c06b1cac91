"""CRIU's requests, images and log. The job has a say in the last two."""

import contextlib
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_agent.criu import stream
from reprise_agent.criu.diagnosis import diagnose
from reprise_agent.criu.images import Edited, Image
from reprise_agent.criu.install.version import parse_version
from reprise_agent.criu.invocation import CriuFailed, Invocation
from reprise_agent.criu.orphans import give_own_sessions
from reprise_proto.v1.criu_pb2 import Process
from tests.fuzz.inputs import examples, mutated, mutated_text, result_or_refusal

TREE = [Process(pid=pid, parent=pid // 2, session=pid % 3, group=pid) for pid in range(1, 6)]
IMAGE = bytes(Image(b"8 of its", TREE))
REQUEST = b"\x0b\0\0\0\n\tfiles.img"


@examples(100)
@given(mutated(REQUEST))
def test_requests(data):
    ours, theirs = socket.socketpair()
    with ours, theirs, result_or_refusal(), contextlib.suppress(stream.BrokenOff):
        theirs.sendall(data[:50_000])
        theirs.close()
        while (name := stream.next_name(ours)) is not None:
            assert isinstance(name, str)


@pytest.mark.parametrize("answered", [False, True])
def test_a_criu_that_dies_in_a_request_has_failed_and_its_log_says_why(answered):
    (log, criu_log), listener = socket.socketpair(), socket.socket(socket.AF_UNIX)
    with log, criu_log, listener, socket.socket(socket.AF_UNIX) as criu:
        listener.bind("")
        listener.listen()
        criu.connect(listener.getsockname())
        criu.sendall(REQUEST)

        def serve(connection, name):
            if answered:
                stream.answer(connection, True)
            criu_log.sendall(b"its last words")
            criu_log.close(), criu.close()
            stream.receive_pipe(connection, name) if answered else stream.answer(connection, True)

        with pytest.raises(CriuFailed) as failure:
            Invocation(None, log, "held").serve_until_held(listener, serve, lambda: 0)
        assert failure.value.log == "its last words"


@examples(150)
@given(mutated(IMAGE))
def test_an_image_is_refused_or_reads_back_the_same(data):
    with result_or_refusal():
        image = Image.parse(data, Process)
        give_own_sessions(image.entries or TREE)
        assert Image.parse(bytes(image), Process) == image


@examples(100)
@given(mutated(IMAGE), st.integers(1, 30))
def test_an_edit_on_the_way(data, size):
    class Source:
        def read(self, name):
            return (memoryview(data[at : at + size]) for at in range(0, len(data), size))

    edited = Edited(Source())
    edited.edit_first("tree", Process, lambda first: setattr(first, "pid", 77))
    with result_or_refusal():
        assert Image.parse(b"".join(edited.read("tree")), Process, most=1).entries[0].pid == 77


@examples(100)
@given(
    mutated_text(
        "Error (files.c:1): File a/b has bad size 1 (expect 2)\n",
        "Error (x): Can't open file a on restore: No such file\n",
        "Version: 4.2.1\n",
    )
)
def test_the_log_and_the_version(text):
    with result_or_refusal():
        assert all(isinstance(words, str) for words in diagnose(text))
        assert all(number >= 0 for number in parse_version(text))
