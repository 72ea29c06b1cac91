"""Jobs that a checkpoint, or an eviction, could leave worse off than it found them."""

import pytest

from testbed import wait_until
from tests.desk import PATIENCE, stages
from tests.isolation.sandbox import start_under

THREADS = r"""
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>
static void *idle(void *unused) { for (;;) pause(); }
int main(void) {
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 1 << 16);
    for (int n = 0; n < 1000; n++)
        pthread_create(&(pthread_t){0}, &small, idle, NULL);
    dprintf(1, "ready\n");
    while (access("go", F_OK))
        ;
    dprintf(1, "last step\n");
}
"""
VFORK = r"""
#include <stdio.h>
#include <unistd.h>
int main(void) {
    if (vfork() == 0) {
        dprintf(1, "child\n");
        while (access("go-0", F_OK))
            usleep(10000);
        _exit(0);
    }
    dprintf(1, "parent\n");
    while (access("go", F_OK))
        usleep(10000);
}
"""


def compiled(desk, source):
    desk.write("job.c", source)
    desk.shell("cc -pthread job.c -o program")
    return ["./program"]


def test_a_thousand_threads_that_end_at_once_take_their_last_step_once(desk):
    job = compiled(desk, THREADS)
    desk.start(job).wait_for("ready").evict()
    desk.finish(job)
    assert desk.read("out") == "ready\nlast step\n"


def test_a_child_of_vfork_is_named_and_the_job_runs_on(desk):
    job = compiled(desk, VFORK)
    running = desk.start(job).wait_for("child")
    assert "`vfork`" in desk.refused("checkpoint", desk.name)
    desk.write("go-0")
    running.wait_for("parent").evict()
    desk.finish(job)
    assert desk.read("out") == "child\nparent\n"


@pytest.mark.parametrize("first", ["job", pytest.param("shim", marks=pytest.mark.slow)])
@pytest.mark.parametrize("status", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_exit_after_a_sigterm_to_every_process_is_an_interruption(any_desk, first, status):
    desk = any_desk
    job = desk.script(f"""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit({status}))
        pause(0)
        print("result")
    """)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    init = desk.show()["init_pid"]
    main = desk.host.run(["cat", f"/proc/{init}/task/{init}/children"]).stdout.strip()
    order = [main, running.pid][:: 1 if first == "job" else -1]
    desk.host.run(["kill", "-TERM", *map(str, order)])
    assert running.wait() in (85, status or 143), running.said
    assert desk.show()["state"] in ("stopped", "interrupted")
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("result\n", "x")


@pytest.mark.parametrize("hierarchy", ["v1", "v2"])
def test_a_suspended_job_is_left_alone(desk, hierarchy):
    mounts = [line.split() for line in desk.host.run(["cat", "/proc/mounts"]).stdout.splitlines()]
    v1 = [m[1] for m in mounts if m[2] == "cgroup" and "freezer" in m[3]]
    tops = v1 if hierarchy == "v1" else [m[1] for m in mounts if m[2] == "cgroup2"]
    if not tops:
        pytest.skip(f"this machine has no freezer of cgroup {hierarchy}")
    group = f"{tops[0]}/{desk.name}"
    file, frozen, thawed = (
        ("freezer.state", "FROZEN", "THAWED") if tops is v1 else ("cgroup.freeze", 1, 0)
    )

    def as_root(script):
        desk.host.run(["sh", "-c", script])

    as_root(f"mkdir {group}")
    try:
        running = start_under(
            desk, ["sh", "-c", f'echo 0 >{group}/cgroup.procs; exec "$@"', "sh"], stages(1)
        )
        running.wait_for("stage 0")
        as_root(f"echo {frozen} >{group}/{file}")
        assert "suspended" in desk.refused("checkpoint", desk.name)
        as_root(f"echo {thawed} >{group}/{file}")
        assert desk.checkpoint()["sequence"] == 1
        desk.write("go")
        running.expect(0)
    finally:
        as_root(f"echo {thawed} >{group}/{file}")
        desk.clear()
        wait_until(
            lambda: not desk.host.run(["rmdir", group], check=False).returncode,
            PATIENCE,
            "no process",
        )
    desk.assert_continued(stages(1))


def test_a_last_line_that_cannot_be_written_is_no_success(desk):
    full = "ulimit -f 1000000; truncate -s 1024000000 full"
    done = desk.shell(f"{full}; reprise run -- echo result >>full", check=False)
    assert done.returncode == 125
    assert "cannot write the job's output" in done.stderr
