"""A restored job has the rights of one that is started in its place, and never more."""

import pytest

from tests.desk import stages
from tests.isolation.sandbox import FILTERED, start_under

# Of a second thread too, since each has its own.
JOB = """
import ctypes, re, threading
def rights():
    status = open("/proc/thread-self/status").read()
    print(*re.findall(r"(?m)^(?:Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|Cpus_allowed).*", status))
    for name in ("limits", "oom_score_adj", "cgroup"):
        print(open(f"/proc/thread-self/{name}").read())
    print("nice", os.nice(0), "securebits", ctypes.CDLL(None).prctl(27))
asked = threading.Event()
other = threading.Thread(target=lambda: asked.wait() and rights())
other.start()
pause(0)
rights()
asked.set()
other.join()
"""
STRICTER = [
    *("nice", "-n", "5", "choom", "-n", "300", "--", "taskset", "-c", "0"),
    *("prlimit", "--nofile=400", "--nproc=3000", "--memlock=4096", "--core=0"),
    *("setpriv", "--no-new-privs", "--bounding-set=-sys_admin,-net_raw,-syslog"),
]


@pytest.mark.parametrize(
    ("first", "then", "shows"),
    [
        pytest.param([], [], "CapEff:\t0000000000000000", id="alike", marks=pytest.mark.slow),
        pytest.param([], STRICTER, "NoNewPrivs:\t1", id="stricter"),
        pytest.param(FILTERED, FILTERED, "Seccomp:\t2", id="filtered", marks=pytest.mark.slow),
    ],
)
def test_it_has_the_rights_of_a_fresh_job(desk, first, then, shows):
    if then is STRICTER:  # Denying io_uring would set no_new_privs in any case.
        desk.env["REPRISE_IO_URING"] = "true"
    job = desk.script(JOB)
    desk.reach(start_under(desk, first, job), 0).evict()
    desk.write("go")
    start_under(desk, then, job).expect(0)
    restored = desk.read("out")
    assert desk.read("starts") == "x"

    desk.write("out")
    start_under(desk, then, job, name=f"{desk.name}-fresh").expect(0)
    assert restored == desk.read("out")
    assert restored.count(shows) == 2


@pytest.mark.slow
def test_a_restore_lets_nobody_out_of_a_filter(desk):
    job = stages(1)
    start_under(desk, [], job).wait_for("stage 0").evict()
    assert "under a seccomp filter" in start_under(desk, FILTERED, job).expect(125).said
    desk.finish(job)
    desk.assert_continued(job)


@pytest.mark.slow
def test_a_restore_gives_no_group_back(desk):
    job, both = stages(1), "--groups=61001,4242"
    start_under(desk, [], job, both).wait_for("stage 0").evict()
    assert "had the groups [4242]" in desk.start(job).expect(125).said
    desk.write("go")
    start_under(desk, [], job, both).expect(0)
    desk.assert_continued(job)
