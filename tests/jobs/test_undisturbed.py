"""Jobs that a checkpoint, or an eviction, could leave worse off than it found them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from reprise_agent.criu.invocation import STALL_SECONDS
from testbed import wait_until
from tests.cgroups import freezer_mount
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
    children = f"/proc/{running.pid}/task/*/children"  # Among them is an embedded agent.
    shims = [running.pid, *desk.host.run(["sh", "-c", f"cat {children}"]).stdout.split()]
    order = [main, *shims] if first == "job" else [*shims, main]
    desk.host.run(["kill", "-TERM", *map(str, order)], check=False)
    assert running.wait() in (85, status or 143), running.said
    assert desk.show()["state"] in ("stopped", "interrupted")
    desk.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("result\n", "x")


@contextlib.contextmanager
def in_freezer(desk, hierarchy):
    """A job, and the shell commands that suspend and resume it."""
    if not (top := freezer_mount(desk.host, hierarchy)):
        pytest.skip(f"this machine has no freezer of cgroup {hierarchy}")
    group = f"{top}/{desk.name}"
    controls = {"v1": ("freezer.state", "FROZEN", "THAWED"), "v2": ("cgroup.freeze", 1, 0)}
    file, *states = controls[hierarchy]
    suspend, resume = (["sh", "-c", f"echo {state} >{group}/{file}"] for state in states)
    desk.host.run(["mkdir", group])
    try:
        enter = ["sh", "-c", f'echo 0 >{group}/cgroup.procs; exec "$@"', "sh"]
        running = start_under(desk, enter, stages(1, 64)).wait_for("stage 0")
        yield suspend, resume
        desk.write("go")
        assert "wrecked" not in running.expect(0).said
    finally:
        desk.host.run(resume)
        desk.clear()
        remove = ["rmdir", group]
        wait_until(
            lambda: not desk.host.run(remove, check=False).returncode, PATIENCE, "no process"
        )
    desk.assert_continued(stages(1, 64))


@pytest.mark.parametrize("hierarchy", ["v1", "v2"])
def test_a_suspended_job_is_left_alone(desk, hierarchy):
    with in_freezer(desk, hierarchy) as (suspend, resume):
        desk.host.run(suspend)
        assert "suspended" in desk.refused("checkpoint", desk.name)
        desk.host.run(resume)
        assert desk.checkpoint()["sequence"] == 1


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_suspension_in_mid_checkpoint_outlasts_crius_time_outs(desk):
    with in_freezer(desk, "v2") as (suspend, resume), ThreadPoolExecutor() as pool:
        init = desk.show()["init_pid"]
        until_traced = f"while grep -q 'TracerPid:.0' /proc/{init}/status; do :; done; {suspend[2]}"
        suspended = pool.submit(desk.host.run, ["sh", "-c", until_traced])
        checkpoint = pool.submit(desk.reprise, "checkpoint", desk.name, timeout=500)
        suspended.result()
        assert not wait([checkpoint], timeout=STALL_SECONDS + 80).done
        desk.host.run(resume)
        checkpoint.result()
        assert desk.checkpoint()["predicted_seconds"] < STALL_SECONDS  # The store was not slow.


def test_a_last_line_that_cannot_be_written_is_no_success(desk):
    full = "ulimit -f 1000000; truncate -s 1024000000 full"
    done = desk.shell(f"{full}; reprise run -- echo result >>full", check=False)
    assert done.returncode == 125
    assert "cannot write the job's output" in done.stderr
