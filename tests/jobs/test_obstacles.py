"""What cannot be checkpointed is named, with its cure, and the job runs on."""

import json
from pathlib import Path

import pytest

from testbed import Site
from tests.desk import REPRISE

LIBC = "import ctypes; libc = ctypes.CDLL(None, use_errno=True)\n"
RING = "libc.syscall(425, 1, ctypes.create_string_buffer(120))"
OBSTACLES = {
    "io_uring": f"assert {RING} >= 0",
    "System V shared memory": "id = libc.shmget(0, 4096, 0o600); libc.shmat(id, None, 0)",
    "inotify": "libc.inotify_add_watch(libc.inotify_init(), b'/usr/bin', 0x200)",
    "container": "import subprocess; subprocess.Popen(['unshare', '-U', 'sh', '-c', 'echo; sleep 600'], stdout=-1).stdout.readline()",  # noqa: E501
}
FABRIC = """
mkdir /run/dev; mount -t tmpfs -o mode=755 tmpfs /run/dev
cp -a /dev/null /dev/zero /dev/urandom /run/dev; mkdir /run/dev/shm /run/dev/infiniband
mount --bind /run/dev /dev; mknod -m 666 "$1" c 1 3
"""
"""Gives one host a device by that name. Mounts there do not reach this machine."""


@pytest.mark.parametrize("named", OBSTACLES)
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
    job = desk.script(f"{LIBC}{OBSTACLES['System V shared memory']}\npause(0)")
    desk.start(job).wait_to_say("System V")
    log = Path(desk.refused("checkpoint", desk.name).partition("log is ")[2].split()[0])
    assert "SysVIPC" in desk.run(["cat", log]).stdout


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
        ("import multiprocessing; lock = multiprocessing.Lock()", "shared memory"),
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
