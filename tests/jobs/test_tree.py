"""Every process of the job comes back, into its new allocation."""

import pytest

from testbed import wait_until
from tests.desk import PATIENCE


def twice_evicted(desk, elsewhere, job):
    desk.reach(desk.start(job), 0).evict()
    elsewhere.reach(elsewhere.start(job), 1).evict()
    desk.finish(job)
    desk.assert_continued(job)


def test_a_pipeline_with_a_background_child(desk, elsewhere):
    job = desk.script("print(*range(5000), sep='\\n'); pause(0); print('b'); pause(1)")
    desk.write(
        "job.sh",
        f"(until [ -e go ]; do sleep 0.1; done; echo late >late) &\n"
        f"{' '.join(job)} | (until [ -e go ]; do sleep 0.1; done; cat) | sort | md5sum\n"
        "wait; cat late\n",
    )
    job = ["bash", "job.sh"]
    twice_evicted(desk, elsewhere, job)


def test_orphans_daemons_and_zombies(desk, elsewhere):
    job = desk.script("""
        reading, writing = os.pipe()
        def orphan(own_session):
            if child := os.fork():
                return os.waitpid(child, 0)
            if own_session: os.setsid()
            if os.fork(): os._exit(0)
            while not os.path.exists("go"): time.sleep(0.01)
            os.write(writing, b"o"); os._exit(0)
        orphan(False); orphan(True)
        if not (zombie := os.fork()): os._exit(7)
        os.waitid(os.P_PID, zombie, os.WEXITED | os.WNOWAIT)
        os.close(writing)
        pause(0)
        pause(1)
        print(open(reading).read(), os.waitstatus_to_exitcode(os.waitpid(zombie, 0)[1]))
    """)
    twice_evicted(desk, elsewhere, job)
    assert desk.read("out") == "oo 7\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_with_its_semaphores_and_shared_memory(desk, elsewhere, method):
    desk.write("jobwork.py", "def square(n):\n    return n * n\n")
    job = desk.script(f"""
        import multiprocessing, jobwork
        from multiprocessing import shared_memory
        del sys.modules["__main__"].__file__  # Or each worker would run this script again.
        context = multiprocessing.get_context("{method}")
        memory = shared_memory.SharedMemory(create=True, size=4096)
        memory.buf[0] = 42
        with context.Pool(2) as pool:
            for step in range(2):
                print(pool.map(jobwork.square, range(step, 9)))
                pause(step)
            print(pool.map(jobwork.square, range(5)))
        with context.Pool(1) as late:
            by_name = shared_memory.SharedMemory(memory.name)
            print(late.map(jobwork.square, [by_name.buf[0]]))
        memory.unlink()
    """)
    twice_evicted(desk, elsewhere, job)
    for host in (desk.host, elsewhere.host):
        assert list(host.path("/dev/shm").glob("link_remap*")) == []


def test_it_gets_the_cpus_and_limits_of_its_new_shim(desk):
    job = desk.script("""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (4096, 4096))
        pause(0)
        kinds = (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_CORE)
        print(len(os.sched_getaffinity(0)), *map(resource.getrlimit, kinds))
    """)
    run = f"reprise run --name {desk.name} --time-limit 4s {' '.join(job)}"
    assert desk.shell(f"ulimit -n 300 -l 32; {run}", check=False).returncode == 85
    desk.write("go")
    result = desk.shell(f"ulimit -n 700 -l 64; taskset -c 0 {run.replace('4s', '1h')}")
    assert result.stdout == "1 (700, 700) (65536, 65536) (4096, 4096)\n"


def test_a_timer_does_not_count_the_wait(desk, elsewhere):
    job = desk.script("""
        import signal, threading
        signal.setitimer(signal.ITIMER_REAL, 3600)
        waiting = threading.Thread(target=threading.Event().wait, args=[3600], daemon=True)
        waiting.start()
        pause(0)
        pause(1)
        print(waiting.is_alive(), 3000 < signal.getitimer(signal.ITIMER_REAL)[0] < 3600)
    """)
    twice_evicted(desk, elsewhere, job)


@pytest.mark.parametrize("restored", [False, True])
def test_the_whole_job_dies_with_its_shim(desk, restored):
    desk.write("job.sh", f"(setsid sleep 600.{abs(hash(desk.name))} &); echo up; sleep 600\n")
    pattern = f"sleep 600.{abs(hash(desk.name))}"
    running = desk.start(["bash", "job.sh"]).wait_for("up")
    if restored:
        running.evict()
        running = desk.start(["bash", "job.sh"]).wait_to_say("continuing")

    def alive():
        return desk.run(["pgrep", "-xf", pattern], check=False).returncode == 0

    wait_until(alive, PATIENCE, "the daemon")
    running.kill()
    wait_until(lambda: not alive(), PATIENCE, "the daemon to die")
