"""Files that move on after a checkpoint, and files that are local to a node."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.desk import PYTHON
from tests.undo.crashes import undone

pytestmark = pytest.mark.faults

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
WRITER = """
    file = open("data", "{mode}", buffering=0)
    for step in range(3):
        file.write(b"step %d\\n" % step * {repeat})
        print("step", step)
        pause(step)
"""
MOVE = "os.mkdir('place'); os.chdir('place')\n    "


def moved_on(desk, job, *flags, printed=""):
    """A checkpoint at the first pause, and a SIGKILL at the second."""
    running = desk.reach(desk.start(job, *flags), 0)
    desk.checkpoint()
    desk.crash(desk.reach(running, 1).wait_for(printed))


def stopped(desk, job, *flags, **options):
    desk.reach(desk.start(job, *flags, **options), 0).evict()


@pytest.mark.parametrize("mode", ["wb", "ab", "w+b", "a+b"])
def test_a_file_and_stdout_go_back_and_what_is_cut_is_kept(desk, elsewhere, mode):
    job = desk.script(WRITER.format(mode=mode, repeat=1))
    moved_on(desk, job, printed="step 1\n")
    assert "/data\n" in elsewhere.finish(job).said
    desk.assert_continued(job)
    assert desk.read("data") == "step 0\nstep 1\nstep 2\n"
    assert all(undone(desk)[name].endswith(b"step 1\n") for name in ("data", "out"))


def test_a_file_too_large_to_hold_is_cut_too_but_never_guessed_at(desk):
    job = desk.script(WRITER.format(mode="wb", repeat=10_000_000))
    moved_on(desk, job)
    assert desk.show()["checkpoints"][0]["logical_bytes"] < 150e6
    left = (desk.folder / "data").stat()
    with (desk.folder / "data").open("r+b") as data:
        data.write(b"S")
    assert "/data was changed by somebody else" in desk.start(job).expect(125).said
    with (desk.folder / "data").open("r+b") as data:
        data.write(b"s")
    os.utime(desk.folder / "data", ns=(left.st_atime_ns, left.st_mtime_ns))
    desk.finish(job)
    assert (desk.folder / "data").stat().st_size == 210_000_000
    assert desk.read("starts") == "x"


@pytest.mark.parametrize("fate", ["rewritten", "replaced", "deleted", "mapped"])
def test_a_file_that_the_checkpoint_holds_comes_back(desk, fate):
    job = desk.script(f"""
        import mmap
        file = open("data", "w+b", buffering=0)
        file.write(b"old")
        view = mmap.mmap(file.fileno(), 3)
        pause(0)
        print(os.pread(file.fileno(), 9, 0), view[:], open("data").read())
        if "{fate}" == "rewritten": os.pwrite(file.fileno(), b"new", 0)
        if "{fate}" == "mapped": view[:] = b"new"
        if "{fate}" == "replaced": open("next", "w").write("new"); os.rename("next", "data")
        if "{fate}" == "deleted": os.unlink("data")
        pause(1)
    """)
    moved_on(desk, job)
    desk.finish(job)
    desk.assert_continued(job)
    assert fate == "deleted" or undone(desk)["data"] == b"new"


def test_a_log_that_another_program_has_open_has_each_line_once(desk):
    job = desk.script(WRITER.format(mode="ab", repeat=1))
    other = ["sh", "-c", "exec >>data; echo other; echo >&2; exec sleep 600"]
    desk.started.append(desk.host.popen(other, user=desk.user, cwd=desk.folder, stderr=-1))
    desk.started[-1].stderr.readline()
    moved_on(desk, job)
    desk.finish(job)
    assert desk.read("data") == "other\nstep 0\nstep 1\nstep 2\n"


def test_a_restore_that_fails_takes_its_changes_back(desk):
    job = desk.script(WRITER.format(mode="wb", repeat=1).replace("for step", MOVE + "for step"))
    moved_on(desk, job)
    (desk.folder / "place").rmdir()
    written = (desk.folder / "data").stat().st_mtime_ns
    assert "/place" in desk.start(job).expect(125).said
    assert (desk.folder / "data").stat().st_mtime_ns == written
    assert desk.read("data") == "step 0\nstep 1\n"
    assert (list(desk.folder.glob("*reprise*")), undone(desk)) == ([], {})


def test_a_script_that_was_edited_meanwhile_stays_edited_and_the_job_reads_the_old(desk):
    desk.write("job.sh", "echo one\nuntil [ -e go ]; do sleep 0.1; done\necho two\n")
    job = ["bash", "job.sh"]
    desk.start(job).wait_for("one").evict()
    desk.write("job.sh", "echo edited\n")
    desk.start(job, "--continue").wait_to_say("continuing").evict()
    desk.finish(job, "--continue")
    assert (desk.read("out"), desk.read("job.sh")) == ("one\ntwo\n", "echo edited\n")


def test_node_local_files_travel(any_desk, request):
    hosts = request.getfixturevalue("site" if any_desk.host.daemons else "no_site").hosts
    job = any_desk.script("""
        import stat, tempfile
        folder = tempfile.mkdtemp(prefix="odd \\n\\xe9")
        os.makedirs(f"{folder}/a/b", 0o750)
        open(f"{folder}/a/b/closed", "w").write("closed")
        os.link(f"{folder}/a/b/closed", f"{folder}/twin")
        os.symlink("a/b", f"{folder}/link")
        os.mkfifo(f"{folder}/fifo")
        shm = tempfile.NamedTemporaryFile("w+", dir="/dev/shm"); shm.write("open"); shm.flush()
        deleted = tempfile.TemporaryFile("w+"); deleted.write("deleted"); deleted.flush()
        os.chdir(folder)
        pause(0)
        pause(1)
        print(open("link/closed").read(), os.path.samefile("twin", "a/b/closed"))
        print(oct(os.stat("a/b").st_mode), stat.S_ISFIFO(os.stat("fifo").st_mode))
        print(open(shm.name).read(), os.pread(deleted.fileno(), 9, 0), sorted(os.listdir()))
    """)
    stopped(any_desk, job)
    elsewhere = any_desk.at(hosts["b"])
    elsewhere.reach(elsewhere.start(job), 1).evict()
    any_desk.host.run(["sh", "-c", "rm -rf /tmp/odd*"])
    any_desk.finish(job)
    any_desk.assert_continued(job)


def test_a_schedulers_scratch_and_what_carry_names_travel_whole(desk, elsewhere):
    for host in (desk.host, elsewhere.host):
        host.run(["mkdir", "-p", "-m", "1777", "/run/user"])
    desk.env["SLURM_TMPDIR"] = f"/run/user/{desk.name}/9"
    desk.shell("mkdir -p $SLURM_TMPDIR/cache work; cd $SLURM_TMPDIR; touch input cache/big")
    job = desk.script("""
        for step in range(3):
            open("work/log", "a").write(f"{step}\\n")
            pause(step)
        print(os.listdir(os.environ["SLURM_TMPDIR"]))
    """)
    flags = ("--carry", "work", "--exclude", "/run/*/cache")
    moved_on(desk, job, *flags)
    elsewhere.finish(job, *flags)
    assert (desk.read("work/log"), desk.read("out")) == ("0\n1\n2\n", "['input']\n")


def test_files_that_are_not_the_jobs_stay_behind(desk, elsewhere, new_desk):
    desk.shell(f"echo >/tmp/{desk.name}-older; sleep 0.2")
    job = desk.script("pause(0)")
    running = desk.reach(desk.start(job), 0)
    new_desk(desk.host, "bob").shell(f"echo >/tmp/{desk.name}-bobs")
    running.evict()
    elsewhere.finish(job)
    assert list(elsewhere.host.path("/tmp").glob(f"{desk.name}*")) == []


@pytest.mark.parametrize("when", ["while it runs", "while it waits"])
def test_a_system_library_is_updated(site, desk, when):
    folder = desk.host.path("/etc") / desk.name  # The site's own /etc.
    folder.mkdir(0o755)
    shutil.copy(LIBRARIES / "libbz2.so.1", folder / "lib.so")
    job = desk.script(f"""
        import ctypes
        version = ctypes.CDLL("/etc/{desk.name}/lib.so").BZ2_bzlibVersion
        version.restype = ctypes.c_char_p
        before = version()
        pause(0)
        pause(1)
        print(version() == before)
    """)

    def update():
        shutil.copy(LIBRARIES / "libz.so.1", folder / "new")
        (folder / "new").replace(folder / "lib.so")

    running = desk.reach(desk.start(job), 0)
    if when == "while it runs":
        update()
    running.evict()
    update()
    desk.reach(desk.start(job), 1).evict()
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("True\n", "x")


@pytest.mark.parametrize(
    "change", ["rm -r env", "rm env/*; cp /bin/true env/lib.so; echo >env/data"]
)
def test_what_it_had_mapped_of_its_own_environment_travels(desk, elsewhere, change):
    desk.shell(f"mkdir env; cp {LIBRARIES}/libbz2.so.1 env/lib.so; seq 500000 >env/data")
    desk.shell("truncate -s 300M env/lib.so")
    job = desk.script("""
        import ctypes, mmap
        version = ctypes.CDLL("env/lib.so").BZ2_bzlibVersion
        version.restype = ctypes.c_char_p
        data = mmap.mmap(os.open("env/data", os.O_RDONLY), 0, access=mmap.ACCESS_COPY)
        pause(0)
        pause(1)
        print(version()[:2], data[-7:])
    """)
    stopped(desk, job)
    desk.shell(change)
    assert desk.show()["fits"] is True
    elsewhere.reach(elsewhere.start(job), 1).evict()
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("b'1.' b'500000\\n'\n", "x")


def test_a_library_that_was_excluded_and_has_changed_is_named(desk):
    desk.shell(f"cp {LIBRARIES}/libbz2.so.1 lib.so")
    job = desk.script("import ctypes; ctypes.CDLL('./lib.so'); pause(0)")
    stopped(desk, job, "--exclude", "lib.so")
    desk.shell("mv lib.so old; echo other >lib.so")
    assert "lib.so had" in desk.start(job).expect(125).said
    assert desk.show()["fits"] is False
    desk.shell("mv old lib.so; chmod 700 lib.so")
    assert desk.show()["fits"] is True
    desk.finish(job)
    desk.assert_continued(desk.script("pass"))


def test_locks_are_held_again(desk, elsewhere):
    job = desk.script("""
        import fcntl
        one, other = open("one", "w"), open("other", "w")
        fcntl.flock(one, fcntl.LOCK_EX); fcntl.lockf(other, fcntl.LOCK_EX)
        pause(0)
        pause(1)
    """)
    stopped(desk, job)
    elsewhere.reach(elsewhere.start(job), 1)
    assert desk.run(["flock", "-n", "one", "true"], check=False).returncode == 1
    probe = "import fcntl; fcntl.lockf(open('other', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert "BlockingIOError" in desk.run([PYTHON, "-c", probe], check=False).stderr


def test_what_others_append_to_a_shared_log_stays(desk):
    job = desk.script(WRITER.format(mode="ab", repeat=1))
    stopped(desk, job)
    desk.shell("echo other >>data")
    desk.finish(job)
    assert desk.read("data") == "step 0\nother\nstep 1\nstep 2\n"


def test_unchanged_scratch_is_stored_once(desk):
    job = desk.script(f"open('/tmp/{desk.name}', 'wb').write(os.urandom(40 << 20)); pause(0)")
    desk.reach(desk.start(job), 0)
    first, second = desk.checkpoint(), desk.checkpoint()
    desk.shell(f"rm /tmp/{desk.name}")
    assert second["logical_bytes"] > 40 << 20
    assert (
        sum(path.stat().st_size for path in desk.stored("packs/*")) < first["logical_bytes"] + 20e6
    )


CLOSED = """
    os.mkdir("runs")
    events = os.path.join("runs", str(os.getpid()))
    for step in range(3):
        for name in ("log.txt", events):
            with open(name, "a") as file: file.write(f"{step}\\n")
        pause(step)
"""


def test_logs_that_are_opened_for_each_line_go_back_but_a_strangers_does_not(desk):
    job = desk.script(CLOSED)
    running = desk.reach(desk.start(job), 0)
    desk.shell("echo 0 >slurm-7.out")
    desk.checkpoint()
    desk.shell("echo 1 >>slurm-7.out")
    desk.crash(desk.reach(running, 1))
    desk.finish(job)
    (events,) = (path for path in desk.folder.glob("runs/*") if not path.suffix)
    assert desk.read("log.txt") == events.read_text() == "0\n1\n2\n"
    assert desk.read("slurm-7.out") == "0\n1\n"


def test_such_a_log_keeps_the_line_of_another_job_that_has_ended(desk):
    job = desk.script(CLOSED)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reprise("run", "sh", "-c", "echo other >>log.txt")
    desk.crash(desk.reach(running, 1))
    desk.finish(job)
    assert desk.read("log.txt") == "0\nother\n1\n2\n"


def test_a_small_working_folder_in_tmp_travels_with_its_older_files(desk, elsewhere):
    desk.shell(f"mkdir -p /tmp/{desk.name}/in; echo older >/tmp/{desk.name}/in/put; sleep 0.2")
    job = desk.script(f"os.chdir('/tmp/{desk.name}'); pause(0); print(open('in/put').read())")
    stopped(desk, job)
    elsewhere.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("older\n\n", "x")
