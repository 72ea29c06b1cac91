"""A drill of a live job's checkpoint, and all that it must leave alone."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, REPRISE, stages

# Only a drill's copy, which has a PID namespace of its own, gets past `wait`.
COPY = """
LIVE = os.readlink("/proc/self/ns/pid")
def wait(number):
    os.mknod(f"paused-{number}")
    while not os.path.exists(f"go-{number}"):
        if os.readlink("/proc/self/ns/pid") != LIVE:
            return True
        time.sleep(0.01)
def attempt(name, action):
    try:
        action()
        print(name, "worked", flush=True)
    except OSError as error:
        print(name, type(error).__name__, flush=True)
"""

BUSY = """
import fcntl, mmap, socket
log = open("log", "a", buffering=1)
fcntl.flock(log, fcntl.LOCK_EX)
table = open("table", "w+b"); table.truncate(4096); fcntl.lockf(table, fcntl.LOCK_EX)
cells = mmap.mmap(table.fileno(), 4096)
shared = open(f"/dev/shm/{os.path.basename(HOME)}", "w+b", buffering=0)
deleted = open("deleted", "w+"); os.unlink("deleted")
os.mkfifo("fifo"); fifo = os.open("fifo", os.O_RDWR | os.O_NONBLOCK); os.write(fifo, b"once")
local = socket.socket(socket.AF_UNIX); local.bind("socket"); local.listen(); local.setblocking(0)
server = socket.create_server(("127.0.0.1", 0)); server.setblocking(False)
os.makedirs("results/old"); open("results/kept", "w").write("result")
secret = os.urandom(8).hex(); open("secret", "w").write(secret)
log.write("before\\n")
if wait(0):
    print("the copy knows", secret, "and its log has", open("log").read().split())
    log.write("copy\\n"); cells[:4] = b"copy"; cells.flush(); shared.write(b"copy")
    os.write(fifo, b"copy"); os.unlink("results/kept"); os.rename("results", "moved")
    open("new", "w").close(); open(f"/tmp/{os.path.basename(HOME)}", "w").close()
    tcp, udp = map(int, open("ports").read().split())
    attempt("tcp", lambda: socket.create_connection(("127.0.0.1", tcp)))
    attempt("unix", lambda: socket.socket(socket.AF_UNIX).connect("outside"))
    attempt("abstract", lambda: socket.socket(socket.AF_UNIX).connect("\\0" + HOME))
    attempt("own", lambda: socket.socket(socket.AF_UNIX).connect("socket"))
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"copy", ("127.0.0.1", udp))
    print("links", *(name for _, name in socket.if_nameindex() if not name[-1:] == "0"))
    print("pythons", sum(open(f"/proc/{p}/comm").read() == "python3\\n"
                         for p in os.listdir("/proc") if p.isdigit()), flush=True)
    sys.exit()
log.write("after\\n"); cells[:4] = b"live"
pause(1)
attempt("visitors", server.accept); attempt("visitors", local.accept)
print(os.read(fifo, 100), cells[:4], shared.tell(), os.path.getsize(shared.name))
"""

LISTENERS = """
import os, select, socket, sys
tcp, udp = socket.create_server(("127.0.0.1", 0)), socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", 0))
named, abstract = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
named.bind("outside"); abstract.bind("\\0" + os.getcwd()); named.listen(); abstract.listen()
open("ports", "w").write(f"{tcp.getsockname()[1]} {udp.getsockname()[1]}")
print("ready", flush=True); sys.stdin.read()
print(len(select.select([tcp, udp, named, abstract], [], [], 0)[0]), "visited")
"""


def drilled(desk, *flags, status=0, under=()):
    words = [*under, REPRISE, "drill", "--json", "--stored", desk.name, *flags]
    result = desk.run(words, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    report = json.loads(result.stdout)
    (job,) = report["jobs"]
    assert report["verdict"] == job["verdict"]
    return job


def snapshot(folder):
    def facts(path):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        return status.st_ino, status.st_mode, status.st_mtime_ns, status.st_ctime_ns, content

    return {path: facts(path) for path in folder.rglob("*") if "heartbeat" not in path.name}


def has_stored_all(desk):
    """The agent writes a run's report, and the recorder its log, some time after the event."""
    events = desk.json("history", desk.name)["history"][-1]["events"]
    logged = b"".join(log.read_bytes() for log in desk.stored("files/*") if log.is_file())
    return any(event["kind"] == "checkpoint" for event in events) and b"paused-1" in logged


def copies(site):
    """The site's processes that are in a drill: they alone have that score."""
    found = []
    for process in psutil.Process(site.init_pid).children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            if Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n":
                alive = process.status() != psutil.STATUS_ZOMBIE
                found += [process.name()] if alive and "drill" not in process.cmdline() else []
    return found


def test_the_copy_runs_and_touches_no_file_no_network_no_record_and_not_the_live_job(desk):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    outside = desk.host.popen([PYTHON, "-c", LISTENERS], user="alice", cwd=desk.folder, **pipes)
    desk.started.append(outside)
    assert outside.stdout.readline() == "ready\n"
    running = desk.reach(desk.start(desk.script(COPY + BUSY), "--every=never"), 0)
    sequence = desk.checkpoint()["sequence"]
    desk.reach(running, 1)
    (desk.folder / "go-0").unlink()
    store = desk.stored("key")[0].parent
    wait_until(lambda: has_stored_all(desk), PATIENCE, "the live job's own writes")
    before = snapshot(desk.folder), snapshot(store)

    job = drilled(desk, "--run-for=1m")

    assert (job["verdict"], job["exit_status"], job["processes"]) == ("passed", 0, 1)
    assert job["checkpoint"]["sequence"] == sequence
    assert job["output"].splitlines() == [
        f"the copy knows {desk.read('secret')} and its log has ['before']",
        *(f"{kind} ConnectionRefusedError" for kind in ("tcp", "unix", "abstract")),
        *("own worked", "links lo", "pythons 1"),
    ]
    assert (snapshot(desk.folder), snapshot(store)) == before
    assert not desk.host.path(f"/tmp/{desk.name}").exists()
    assert outside.communicate("")[0] == "0 visited\n"
    assert desk.checkpoint()["sequence"] == sequence + 1  # Its claim still stands.
    desk.write("go")
    running.expect(0)
    assert desk.read("out") == "visitors BlockingIOError\n" * 2 + "b'once' b'live' 0 0\n"
    assert (desk.read("log"), desk.read("starts")) == ("before\nafter\n", "x")


def drilling(site, desk):
    """Returns once the copy exists, which then stays."""
    argv = ["env", "--default-signal", REPRISE, "drill", "--stored", desk.name, "--run-for=1h"]
    desk.started.append(drill := desk.host.popen(argv, user="alice", cwd=desk.folder))
    wait_until(lambda: "python3" in copies(site), PATIENCE, "the copy")
    return drill


def test_neither_a_link_nor_the_copys_open_files_reach_the_real_job(site, desk):
    command = desk.script("""
        os.mkdir("results"); log = open("results/log", "a", buffering=1)
        log.write("before\\n"); pause(0); log.write("after\\n"); pause(1)
    """)
    running = desk.reach(desk.start(command), 0)
    desk.checkpoint()
    desk.reach(running, 1)
    desk.shell('mv results moved; ln -s "$PWD/moved" results')
    before = snapshot(desk.folder)
    assert "undid later changes to" in "".join(drilled(desk, "--run-for=0.1s")["notices"])
    assert snapshot(desk.folder) == before

    desk.shell("rm results; mv moved results")
    drill = drilling(site, desk)
    desk.crash(running)
    desk.finish(command)
    assert drill.poll() is None
    assert (desk.read("results/log"), desk.read("starts")) == ("before\nafter\n", "x")
    drill.terminate()
    wait_until(lambda: not copies(site), PATIENCE, "the copy to end")


RIGHTS = """
def rights():
    kept = ("Uid", "Gid", "Groups", "CapEff", "CapPrm", "CapAmb")
    return [line for line in open("/proc/self/status") if line.startswith(kept)]
before = rights()
if wait(0):
    print("same", rights() == before, os.nice(0))
    for path in ("roots/secret", "masked", "covered/under", "device"):
        attempt(path, lambda: print(repr(open(path).read())))
    for path in ("roots/open", "roots/new", "frozen/new", "listed/new", "covered/new"):
        attempt(path, lambda: open(path, "a"))
"""
SCENERY = """
mkdir roots covered frozen listed; echo x >roots/open; (umask 077; echo x >roots/secret)
echo x >masked; mount --bind /dev/null masked; echo x >covered/under; mknod -m 666 device c 1 3
mount -t tmpfs -o mode=755 tmpfs covered; mount -t tmpfs -o ro,uid=$1 tmpfs frozen
mount -t tmpfs -o mode=755,gid=$2 tmpfs listed
"""
# The owner may do all, another user may write, and the group may only read: the mode shows rwx.
ACL = bytes.fromhex(
    "0200000001000700ffffffff020007003930000004000500ffffffff10000700ffffffff20000500ffffffff"
)


def test_the_copy_has_no_right_that_its_user_lacks_and_nobody_else_can_drill_it(desk, new_desk):
    owner = desk.folder.stat()
    ids = (str(owner.st_uid), str(owner.st_gid))
    desk.host.run(["sh", "-ec", SCENERY, "sh", *ids], cwd=desk.folder)
    try:
        os.setxattr(desk.host.path(desk.folder / "listed"), "system.posix_acl_access", ACL)
        desk.reach(desk.start(desk.script(COPY + RIGHTS)), 0)
        desk.checkpoint()
        assert drilled(desk, "--run-for=1m", under=["nice", "-3"])["output"].splitlines() == [
            *(
                f"same True {min(19, os.nice(0) + 3)}",
                "roots/secret PermissionError",
                "''",
                "masked worked",
            ),
            *("covered/under FileNotFoundError", "device PermissionError"),
            *("roots/open PermissionError", "roots/new PermissionError", "frozen/new OSError"),
            *("listed/new PermissionError", "covered/new PermissionError"),
        ]
    finally:
        desk.host.run(["umount", "masked", "covered", "frozen", "listed"], cwd=desk.folder)
    assert "there is no job" in new_desk(desk.host, "bob").refused("drill", "--stored", desk.name)


def test_damage_fails_the_drill_and_a_name_stays_text_in_junit(desk):
    desk.name = '<a> & "b" ]]> é'
    store = ("--store", str(desk.folder / "store"))
    desk.start(stages(1), *store).wait_for("stage 0").evict()
    for pack in desk.folder.glob("store/*/*/packs/*"):
        pack.write_bytes(pack.read_bytes()[::-1])
    result = desk.reprise("drill", "--all-stored", "--junit=report.xml", *store, check=False)
    assert result.returncode == 1
    assert result.stdout.startswith("FAILED: Of the jobs, 1 failed.")
    (case,) = ElementTree.parse(desk.folder / "report.xml").iter("testcase")
    assert case.get("name") == desk.name
    assert "was altered" in case.find("failure").text


@pytest.mark.slow
def test_a_stopped_job_is_drilled_on_another_node_and_then_continues(desk, elsewhere):
    command = desk.script("""
        import multiprocessing, tempfile
        if __name__ == "__main__":
            with tempfile.TemporaryDirectory() as folder, open(f"{folder}/f", "w+") as file:
                os.chdir(folder); file.write("carried"); file.flush(); os.openpty()
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    pause(0)
                    print(pool.map(abs, [-1, -2]), open("f").read())
    """)
    desk.reach(desk.start(command), 0).evict()
    waiting = drilled(elsewhere, "--run-for=0.5s")
    assert (waiting["exit_status"], waiting["processes"]) == (None, 3)
    desk.write("go")
    before = snapshot(elsewhere.host.path("/tmp"))
    assert drilled(elsewhere, "--run-for=1m")["output"] == "[1, 2] carried\n"
    assert snapshot(elsewhere.host.path("/tmp")) == before
    elsewhere.start(command).expect(0)
    desk.assert_continued(command)


@pytest.mark.slow
def test_a_job_that_never_stops_writing_is_drilled_beside_itself(desk):
    command = desk.script("""
        log = open("log", "ab", buffering=0)
        os.mknod("paused-0")
        for number in range(10**9):
            log.write(b"%d\\n" % number)
            assert log.tell() == os.path.getsize("log")
            open(f"own/{number}", "w").close()
            if number: os.unlink(f"own/{number - 1}")
            time.sleep(0.05)
    """)
    desk.run(["mkdir", "own"])
    running = desk.reach(desk.start(command, "--carry=own"), 0)
    desk.checkpoint()
    for _ in range(3):
        assert drilled(desk, "--run-for=0.3s")["exit_status"] is None
    assert running.process.poll() is None
    lines = desk.read("log").split()
    assert lines == list(map(str, range(len(lines))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "verdict", "why"),
    [
        ("os.kill(os.getpid(), 4)", "failed", "died of SIGILL"),
        ("sys.exit(3)", "inconclusive", "ended with status 3"),
    ],
)
def test_a_copy_that_ends_badly(desk, ending, verdict, why):
    desk.reach(desk.start(desk.script(f"{COPY}wait(0); {ending}")), 0)
    desk.checkpoint()
    job = drilled(desk, "--run-for=1m", status=1)
    assert job["verdict"] == verdict
    assert why in job["why"]


@pytest.mark.slow
def test_what_would_refuse_a_real_restore_fails_the_drill(desk):
    desk.run(["cp", "/bin/sh", "shell"])
    running = desk.start(["./shell", "-c", "echo up; sleep 600; :"], "--exclude=shell")
    running.wait_for("up").evict()
    desk.run(["cp", "/bin/cat", "shell"])
    job = drilled(desk, status=1)
    assert job["verdict"] == "failed"
    assert f"file-content: {desk.folder}/shell" in job["why"]


@pytest.mark.slow
def test_a_copy_that_would_crowd_the_node_is_not_made(desk):
    command = desk.script("file = open('large', 'ab'); pause(0)")
    desk.reach(desk.start(command), 0)
    desk.checkpoint()
    os.truncate(desk.folder / "large", psutil.virtual_memory().total)
    job = drilled(desk, status=1)
    (desk.folder / "large").unlink()
    assert job["verdict"] == "inconclusive"
    assert "is whole, but a copy of the job and of the files that it writes needs" in job["why"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_copy_ends_with_the_drill(site, desk, number):
    running = desk.start(stages(1)).wait_for("stage 0")
    desk.checkpoint()
    drill = drilling(site, desk)
    drill.send_signal(number)
    assert drill.wait(PATIENCE) in (128 + signal.SIGINT, -signal.SIGKILL)
    wait_until(lambda: not copies(site), PATIENCE, "the copy to end")
    desk.write("go")
    running.expect(0)
    desk.assert_continued(stages(1))


@pytest.mark.slow
def test_nothing_is_restored_for_a_caller_in_namespaces_that_it_has_furnished(desk):
    desk.start(stages(1)).wait_for("stage 0").evict()
    job = drilled(desk, status=1, under=["unshare", "--map-current-user", "--mount"])
    assert (job["verdict"], job["processes"]) == ("inconclusive", 0)
    assert "started in a container" in job["why"]


@pytest.mark.slow
@pytest.mark.parametrize(("user", "verdict"), [("root", "passed"), ("alice", "inconclusive")])
def test_without_a_site_agent_only_root_can_isolate(no_site, new_desk, user, verdict):
    desk = new_desk(no_site.hosts["a"], user)
    running = desk.start(stages(1)).wait_for("stage 0")
    assert drilled(desk, status=1)["why"] == "It has no checkpoint."
    desk.checkpoint()
    job = drilled(desk, "--run-for=0.2s", status=int(verdict != "passed"))
    assert job["verdict"] == verdict
    assert ("is whole, but isolating its restore takes a site agent" in job["why"]) == (
        user == "alice"
    )
    desk.write("go")
    running.expect(0)
    desk.assert_continued(stages(1))
