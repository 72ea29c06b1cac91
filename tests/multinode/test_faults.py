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

from reprise_core.linux.processes import children, command, owned_by
from tests.desk import PATIENCE, REPRISE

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
