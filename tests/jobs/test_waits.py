"""A job that is waiting when it is frozen does not notice."""

from testbed import wait_until
from tests.desk import PATIENCE

CALLS = """
    import ctypes, threading
    libc = ctypes.CDLL(None)
    reading, writing = os.pipe()
    def naps():
        failed = 0
        while not os.path.exists("go"):
            failed |= libc.usleep(300_000) | libc.poll(None, 0, 300)
        results["naps"] = failed
    calls = {
        "sleep": lambda: libc.sleep(3600),
        "poll": lambda: libc.poll((ctypes.c_int * 2)(reading, 1), 1, -1),
    }
    results = {}
    for name, call in calls.items():
        run = lambda name=name, call=call: results.update({name: call()})
        threading.Thread(target=run, daemon=True).start()
    os.mknod("paused-0")
    naps()
    print(results)
"""


def test_sleeps_and_polls_are_not_interrupted(desk, elsewhere):
    job = desk.script(CALLS)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    running.evict()
    elsewhere.finish(job)
    assert (desk.read("out"), desk.read("starts")) == ("{'naps': 0}\n", "x")


def test_a_long_wait_is_interrupted_rather_than_begun_again(desk):
    job = desk.script(
        "import ctypes; print('waits', flush=True); ctypes.CDLL(None).poll(0, 0, 9**9)"
    )
    running = desk.start(job).wait_for("waits")

    def ended():
        desk.reprise("checkpoint", desk.name, check=False)
        return running.process.poll() == 0

    wait_until(ended, PATIENCE, "the wait to end")


def test_tail_follows_a_log_with_inotify(desk, elsewhere):
    desk.write("log", "one\n")
    job = ["tail", "-F", "log"]
    running = desk.start(job).wait_for("one")
    assert "Found nothing" in desk.reprise("doctor", desk.name).stdout
    desk.checkpoint()
    desk.shell("echo two >>log")
    running.wait_for("two").evict()
    running = elsewhere.start(job).wait_to_say("continuing")
    desk.shell("echo three >>log")
    running.wait_for("three")
    assert desk.read("out") == "one\ntwo\nthree\n"
