"""A job that is waiting when it is frozen does not notice."""

import itertools
import signal

import pytest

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


def test_long_waits_end_neither_early_nor_never_under_frequent_checkpoints(desk):
    desk.shell("cc -pthread waits.c -o waits")
    desk.start(["./waits", "11"], "--every", "2s").expect(0)
    assert desk.read("out") == "waiting\ndone\n"
    assert desk.show()["checkpoints_taken"] > 1


@pytest.mark.slow
def test_nor_if_every_slice_is_shorter_than_they_are(desk, elsewhere):
    desk.shell("cc -pthread waits.c -o waits")
    places = itertools.cycle([desk, elsewhere])

    def has_ended():
        running = next(places).start(["./waits", "6"], "--time-limit", "6s")
        assert running.wait() in (0, 85), running.said
        return running.wait() == 0

    wait_until(has_ended, PATIENCE, "the waits to end")
    assert desk.read("out") == "waiting\ndone\n"
    assert desk.show()["runs"] > 1


def test_a_signal_still_ends_a_wait_that_was_begun_again(desk):
    job = desk.script("""
        import ctypes, signal
        signal.signal(signal.SIGUSR1, lambda *_: None)
        print("waits", flush=True)
        print(ctypes.CDLL(None).poll(0, 0, 9**9))
    """)
    running = desk.start(job).wait_for("waits")
    desk.checkpoint()
    wait_until(
        lambda: running.process.send_signal(signal.SIGUSR1) or running.process.poll() is not None,
        PATIENCE,
        "the wait to end",
    )
    assert desk.read("out") == "waits\n-1\n"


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
