"""A job that keeps a log behaves as one that does not."""

import subprocess

import pytest

from tests.undo.crashes import PROGRAMS, shell

pytestmark = pytest.mark.faults


def logged(desk, job, **options):
    """Its output, of which all after its pause was made with the log on."""
    running = desk.reach(desk.start(job, **options), 0)
    desk.checkpoint()
    desk.write("go")
    running.expect(0)
    assert "cannot be undone" not in running.said
    return desk.read("out")


def test_calls_locks_signals_and_errors(desk):
    job = desk.script("""
        import errno, fcntl, resource, signal, subprocess
        locked = open("locked", "wb", buffering=0); locked.write(bytes(200_000))
        fcntl.lockf(locked, fcntl.LOCK_EX)
        pause(0)
        locked.seek(0); locked.write(b"x")
        probe = "import fcntl; fcntl.lockf(open('locked', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        print(subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode)
        signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.001, 0.001)
        for n in range(2000):
            os.mkdir("a"); os.rmdir("a"); open("b", "w").close(); os.rename("b", "c")
        signal.setitimer(0, 0)
        for call in ("os.mkdir('c')", "os.rmdir('.')", "os.unlink('no/such')",
                     "open('/usr/x', 'w')", "os.rename('c', '/dev/shm/c')", "os.write(99, b'x')",
                     "os.link('c', 'c')",
                     "os.posix_fallocate(0, 0, 1)", "os.mkdir('x' * 5000)", "os.utime('no')"):
            try: eval(call)
            except OSError as error: print(errno.errorcode[error.errno])
        print(sorted(os.listdir("/proc/self/fd")), [name for name in os.environ if "LD_" in name])
        print(b"LD_PRELOAD" in open("/proc/self/environ", "rb").read())
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print(sorted(n for n in os.listdir() if "reprise" in n))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        locked.seek(100_000); print(locked.write(b"x"))
    """)
    assert logged(desk, job, stdin=subprocess.DEVNULL) == desk.uninterrupted(job)


@pytest.mark.slow
def test_threads_are_cancelled_and_other_preloads_work(desk):
    source = PROGRAMS / "cancelled.c"
    subprocess.run(["gcc", "-pthread", "-o", desk.folder / "cancelled", source], check=True)
    subprocess.run(["gcc", "-fsanitize=address", "-o", desk.folder / "checked", source], check=True)
    job = shell(
        desk,
        """
        pause 0; ./cancelled; ASAN_OPTIONS=detect_leaks=0 ./checked
        LD_PRELOAD=libbz2.so.1 sh -c 'echo $LD_PRELOAD; grep -q libbz2 /proc/self/maps'
        """,
    )
    assert logged(desk, job) == "cancelled\ncancelled\nlibbz2.so.1\n"


@pytest.mark.slow
def test_a_static_program_that_outlives_the_job_can_still_write(desk):
    source = PROGRAMS / "bare.c"
    subprocess.run(["gcc", "-static", "-o", desk.folder / "bare", source], check=True)
    later = "until [ -e later ]; do sleep 0.02; done; echo alive >left"
    logged(desk, shell(desk, f"pause 0; ./bare sh -c '{later}' >&- 2>&- &"))
    desk.write("later")
    desk.shell("until grep -qs alive left; do sleep 0.02; done", timeout=60)
