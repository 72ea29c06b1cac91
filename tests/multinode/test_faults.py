"""Whoever is killed at whichever step, no rank stays frozen, and no checkpoint mixes two moments.

The ring checks every byte, so parts from different moments would fail it.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import time

import pytest

from reprise_agent.files.last_run import BETWEEN_NODES
from reprise_core.linux.processes import children, command, owned_by
from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, REPRISE

pytestmark = [pytest.mark.multinode, pytest.mark.faults]

CHECKPOINT = ("joined", "frozen", "captured", "stored")
RESTORE = ("hello", "files", "restored")
QUICK = {("frozen", "worker", 1), ("captured", "agent", 0)}


def cases(steps, victims):
    return [
        pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow])
        for case in itertools.product(steps, victims, (0, 1))
    ]


def with_word(pids, word):
    return [pid for pid in pids if word in b" ".join(command(pid)[1])]


@contextlib.contextmanager
def killing(group, step, victim, index):
    """As soon as the block has led any part to post that step. An agent is started again."""
    agent, (notes,) = group.parts[index].host.agent, group.desk.stored("group")
    before = set(os.listdir(notes))
    own = [
        pid for pid in owned_by(notes.stat().st_uid) if command(pid)[0] == bytes(group.desk.folder)
    ]
    ranks = [pid for pid in own if command(pid)[1][1:3] == [b"ring.py", b"%d" % index]]
    yield
    deadline = time.monotonic() + PATIENCE
    while not (
        any(f"-{step}." in name for name in set(os.listdir(notes)) - before)
        # This part may be behind the one that has posted, and have none yet.
        and (workers := with_word(children(agent.process.pid), b"reprise_agent.worker"))
    ):
        assert time.monotonic() < deadline, group.said
        time.sleep(0.002)
    if victim == "agent+worker":  # Or one that has no request yet would leave with its agent.
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
    if "agent" in victim:
        agent.kill()
    killed = []
    for pid in {"rank": ranks, "agent": []}.get(victim, workers):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)
    if "agent" in victim:
        agent.start()
    assert killed or victim == "agent", f"there was no {victim} to kill"


@pytest.mark.parametrize(
    ("step", "victim", "index"), cases(CHECKPOINT, ("agent", "worker", "agent+worker", "rank"))
)
def test_a_kill_during_a_checkpoint(group, hosts, step, victim, index):
    group.megabytes = 20
    desk = group.start(hosts[:2]).advance().desk
    desk.checkpoint()
    with killing(group, step, victim, index):
        asking = desk.host.popen(
            [REPRISE, "checkpoint", desk.name], user=desk.user, stderr=subprocess.DEVNULL
        )
    asking.wait(PATIENCE)
    if victim != "rank":
        group.advance().parts[0].kill()
    assert all(part.wait() for part in group.parts), group.said
    group.start(hosts[1:]).finish()


@pytest.mark.parametrize(("step", "victim", "index"), cases(RESTORE, ("agent", "worker")))
def test_a_kill_during_a_restore(group, hosts, step, victim, index):
    group.start(hosts[:2]).advance().evict()
    with killing(group, step, victim, index):
        group.start(hosts[:2])
    group.desk.write("go")
    if {part.wait() for part in group.parts} != {0}:
        assert victim == "worker", group.said
        group.start(hosts[1:])
    group.finish()


COUNTER = """
import itertools, os, sys, time
with open(f"starts-{sys.argv[1]}", "a") as starts:
    starts.write("x")
with open(f"log-{sys.argv[1]}", "w", buffering=1) as log:
    for number in itertools.takewhile(lambda _: not os.path.exists("go"), itertools.count()):
        print(number, file=log)
        time.sleep(0.005)
"""


@pytest.mark.slow
def test_what_one_part_wrote_in_a_restore_that_failed_is_undone(group, hosts):
    """Part 0 undoes it, although its own last run ended earlier."""

    def start(hosts):
        group.parts = [
            group.start_part(host, index, command=[PYTHON, "-c", COUNTER, str(index)])
            for index, host in enumerate(hosts)
        ]
        return group

    def stopped_worker(index, note):
        def posted():
            return any(name.endswith(note) for name in set(os.listdir(notes)) - before)

        wait_until(posted, PATIENCE, note, longest_pause=0.002)
        workers = with_word(children(hosts[index].agent.process.pid), b"reprise_agent.worker")
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        return workers

    start(hosts[:2]).advance().evict()
    (notes,), lines = group.desk.stored("group"), len(group.lines(1))
    before, saved_at = set(os.listdir(notes)), time.time()
    wait_until(lambda: time.time() > saved_at + 2 * BETWEEN_NODES)  # No clock is that far off.
    start(hosts[:2])
    second = stopped_worker(1, "-files.0")
    first = stopped_worker(0, "-restored.0")
    for pid in second:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: len(group.lines(1)) > lines, PATIENCE, "a line of rank 1")
    for pid in first:
        os.kill(pid, signal.SIGKILL)
    assert all(part.wait() for part in group.parts), group.said
    group.desk.write("go")
    start(hosts[1:]).expect(0)
    for index in range(2):
        assert group.lines(index) == [*map(str, range(len(group.lines(index))))]
        assert group.desk.read(f"starts-{index}") == "x"
