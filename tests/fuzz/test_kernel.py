"""What the kernel passes on from a job: its names in /proc, its files, its greetings."""

import contextlib
import ctypes
import mmap
import os
import socket
import threading
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from reprise_agent.compat.identity import identify
from reprise_agent.gpu.holders import Holder, runs_nccl
from reprise_agent.linux.cgroups import cgroups_of
from reprise_agent.service.peer_auth import PeerAuth
from reprise_core.linux import maps, processes
from reprise_core.linux.mounts import mounts
from reprise_core.linux.processes import Process
from tests.fuzz.inputs import examples, mutated, result_or_refusal

_PR_SET_NAME = 15
_PIECES = [b"\n", b"\r", b"\x1c", b"\xc2\x85", b"\xff", b" ", b")", b":", b"\\", b"Uid:\t7", b"Z"]
names = st.lists(st.sampled_from(_PIECES), min_size=1, max_size=6).map(b"".join)


@examples(100)
@given(names)
@example(b"\rUid:\t7")
def test_a_process_cannot_pass_for_another_by_its_name(name):
    seen = []

    def look():
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name)
        own = threading.get_native_id()
        seen.extend([processes.status(own), Process.find(own), processes.is_dying(own)])

    (thread := threading.Thread(target=look)).start()
    thread.join()
    status, process, ending = seen
    assert status.keys() == processes.status(os.getpid()).keys()
    assert status["Uid"] == [str(os.getuid())] * 4
    assert process.started >= Process.find(os.getpid()).started
    assert not ending


@examples(50)
@given(names)
def test_mapped_files(tmp_path, name):
    path = bytes(tmp_path) + b"/" + name
    with open(path, "w+b") as file:
        file.truncate(1)
        with mmap.mmap(file.fileno(), 1):
            assert path in {region.path for region in maps.regions(os.getpid())}


@examples(50)
@given(names)
def test_mount_points_and_cgroups(tmp_path, name):
    """The kernel escapes four characters in the first, and forbids a line feed in the second."""
    escaped = b"".join(b"\\%03o" % c if c in b" \t\n\\" else bytes([c]) for c in name)
    group = name.replace(b"\n", b"") + b"4:memory:/other"
    (tmp_path / "1").mkdir(exist_ok=True)
    (tmp_path / "1/mountinfo").write_bytes(b"1 0 8:1 / /%s rw - ext4 /dev/sda1 rw\n" % escaped)
    (tmp_path / "1/cgroup").write_bytes(b"0::/%s\n" % group)
    assert [mount.point for mount in mounts(tmp_path, 1)] == [Path("/", os.fsdecode(name))]
    assert cgroups_of(1, tmp_path) == [((), Path("/", os.fsdecode(group)))]


@examples(50)
@given(names)
def test_the_names_of_sockets(name):
    holder = Holder.__new__(Holder)
    vars(holder).update(pid=os.getpid(), shares_with_nccl=False)
    assert not runs_nccl(holder)
    with socket.socket(socket.AF_UNIX) as named:
        named.bind(b"\0%d%s/nccl-socket-0" % (os.getpid(), name))
        assert runs_nccl(holder) or b"\n" in name


@examples(100)
@given(mutated(Path("/bin/true").read_bytes()[:1000]))
def test_programs(tmp_path, data):
    (tmp_path / "program").write_bytes(data)
    root = os.open(tmp_path, os.O_PATH)
    with result_or_refusal():
        file = identify(root, b"/program")
        assert file.size_bytes == len(data)
        assert file.build_id or file.sample_hash
    os.close(root)


@pytest.fixture(scope="module")
def auth(tmp_path_factory):
    path = tmp_path_factory.mktemp("door") / "door"
    with contextlib.closing(PeerAuth(path)) as auth:
        auth.open()
        yield auth, path


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@examples(100)
@given(mutated(b"hello", b"hello 0 1", b"hello a a"), st.integers(0, 10))
def test_greetings(auth, greeting, descriptors):
    auth, path = auth
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link, open(os.devnull) as passed:
        link.settimeout(60)
        link.connect(str(path))
        socket.send_fds(link, [greeting[:2000]], [passed.fileno()] * descriptors)
        if answer := link.recv(256).decode():
            with auth.caller(answer.removeprefix("token ")) as caller:
                assert (caller.user.uid, caller.process.pid) == (os.getuid(), os.getpid())
                assert len(caller.descriptors) <= descriptors
