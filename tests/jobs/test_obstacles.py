"""What cannot be checkpointed is named, with its cure, and the job runs on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from reprise_agent.preflight import obstacles
from testbed import Site
from tests.desk import OBSTACLE, REPRISE

LIBC = "import ctypes; libc = ctypes.CDLL(None, use_errno=True)\n"
RING = "libc.syscall(425, 1, ctypes.create_string_buffer(120))"
OBSTACLES = {
    "io_uring": f"assert {RING} >= 0",
    "Multipath TCP": "assert libc.socket(2, 1, 262) >= 0",
    "main thread has ended": "import threading; threading.Thread(target=lambda: (time.sleep(0.5), pause(0), os._exit(0))).start(); libc.syscall(60, 0)",  # noqa: E501
    "epoll set": "import select; loop = select.epoll(); os.fork() and os._exit(os.wait()[1]); loop.register(os.pipe()[0])",  # noqa: E501
    "message queue": OBSTACLE,
    # Only a trial shows the next ones.
    "cannot be saved. CRIU says": "ends = os.pipe2(os.O_DIRECT)",
    "unread inotify events": "libc.inotify_add_watch(libc.inotify_init(), b'.', 0x100)",
    "its own current folder": "import threading; threading.Thread(target=lambda: (libc.unshare(0x200), pause(0))).start(); sys.exit()",  # noqa: E501
    "has not accepted a connection": "import socket; server = socket.create_server(('', 0)); client = socket.create_connection(server.getsockname())",  # noqa: E501
    "inotify": "libc.inotify_add_watch(libc.inotify_init(), b'/usr/bin', 0x200)",
    "container": "import subprocess; subprocess.Popen(['unshare', '-U', 'sh', '-c', 'echo; sleep 600'], stdout=-1).stdout.readline()",  # noqa: E501
}
FABRIC = """
mkdir /run/dev; mount -t tmpfs -o mode=755 tmpfs /run/dev
cp -a /dev/null /dev/zero /dev/urandom /run/dev; mkdir /run/dev/shm /run/dev/infiniband
mount --bind /run/dev /dev; mknod -m 666 "$1" c 1 3
"""
"""Gives one host a device by that name. Mounts there do not reach this machine."""


SLOW = ("has not accepted a connection", "its own current folder", "unread inotify events")


@pytest.mark.parametrize(
    "named",
    [pytest.param(named, marks=[pytest.mark.slow] * (named in SLOW)) for named in OBSTACLES],
)
def test_doctor_and_a_failed_checkpoint_name_it(desk, named):
    job = desk.script(f"{LIBC}{OBSTACLES[named]}\npause(0)")
    running = desk.reach(desk.start(job, "--io-uring"), 0)
    doctor = desk.reprise("doctor", desk.name, "--json", check=False)
    (obstacle,) = json.loads(doctor.stdout)["obstacles"]
    assert doctor.returncode == 1
    assert named in obstacle["what"]
    assert "(pid " in obstacle["what"]
    assert obstacle["cure"]
    assert named in desk.refused("checkpoint", desk.name, "--stop")
    desk.write("go")
    running.expect(0)


def test_run_says_so_by_itself_and_the_user_can_read_crius_log(desk):
    job = desk.script(f"{LIBC}{OBSTACLES['cannot be saved. CRIU says']}\npause(0)")
    desk.start(job).wait_to_say("cannot be checkpointed as it is: python3 (pid")
    log = Path(desk.refused("checkpoint", desk.name).partition("log is ")[2].split()[0])
    assert "packetized" in desk.run(["cat", log]).stdout


def test_io_uring_seems_absent_unless_asked_for(desk):
    job = desk.script(f"{LIBC}pause(0); print({RING}, os.strerror(ctypes.get_errno()))")
    running = desk.reach(desk.start(job), 0)
    assert "Found nothing" in desk.reprise("doctor", desk.name).stdout
    running.evict()
    desk.finish(job)
    assert desk.read("out") == "-1 Function not implemented\n"


@pytest.mark.parametrize(
    ("code", "named"),
    [
        (
            "import _ctypes, shutil; _ctypes.dlopen(shutil.copy(_ctypes.__file__, './l'))\n"
            "os.unlink('l')",
            "deleted file",
        ),
        (
            "import socket; server = socket.create_server(('127.0.0.1', 0))\n"
            "ends = socket.create_connection(server.getsockname()), server.accept()",
            "TCP connection",
        ),
    ],
)
def test_what_needs_root_is_said_plainly(no_site, new_desk, code, named):
    desk = new_desk(no_site.hosts["a"])
    running = desk.reach(desk.start(desk.script(f"{code}\npause(0)")), 0)
    for said in (
        desk.reprise("doctor", desk.name, check=False).stdout,
        desk.refused("checkpoint", desk.name, "--stop"),
    ):
        assert named in said
        assert "site agent" in said
    desk.write("go")
    running.expect(0)


def test_infiniband_is_named_in_the_first_minute(new_desk):
    with Site(REPRISE) as site:
        host, device = site.add_host("a"), "/dev/infiniband/uverbs0"
        host.run(["sh", "-ec", FABRIC, "sh", device])
        desk = new_desk(host)
        running = desk.start(desk.script(f"verbs = open({device!r}); pause(0)"))
        assert "--notify" in running.wait_to_say("uses InfiniBand").said
        desk.write("go")
        running.expect(0)


def test_a_connection_that_is_accepted_late_is_waited_for(desk, elsewhere):
    job = desk.script("""
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        while not os.path.exists("go"):  # There is nearly always one that waits.
            with socket.create_connection(server.getsockname()) as client:
                client.send(b"x"), time.sleep(0.05)
                with server.accept()[0] as end:
                    assert end.recv(1) == b"x"
                    os.path.exists("paused-0") or os.mknod("paused-0"); time.sleep(0.03)
    """)
    desk.reach(desk.start(job), 0).evict()
    elsewhere.finish(job)
    assert desk.read("starts") == "x"


EXITS_WITH_THREADS = """
import os, threading, time
memory = b"x" * (64 << 20)
for _ in range(16):
    threading.Thread(target=time.sleep, args=[600]).start()
os._exit(0)
"""


def test_a_process_that_is_exiting_has_not_outlived_its_main_thread():
    """Its main thread is often the first to go, and the last has its memory to give back."""
    for _ in range(5):
        with subprocess.Popen([sys.executable, "-S", "-c", EXITS_WITH_THREADS]) as process:
            while process.poll() is None:
                assert [*obstacles._leader(process.pid)] == []
