"""The faults. Each is a block: entered before the operation, it yields what to do at the step.

That returns a test of whether the fault has really struck, or None if its victim was not there.
Leaving the block mends what an administrator would.
"""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from reprise_core.linux.processes import Process
from testbed import wait_until
from tests.desk import PATIENCE
from tests.faults import tripwire
from tests.faults.rig import is_job, words_of

RIVAL = "start a second copy"

_IS = {
    "CRIU": lambda pid, words: b" --stream " in words and not words.startswith(b"reprise-enter"),
    "CUDA helper": lambda pid, words: b"caller.py" in words,
    "job": lambda pid, words: is_job(pid),
}


@dataclass(frozen=True)
class Fault:
    inflicted: Callable
    applies: Callable = lambda step, present: True
    """Given a step, and the victims that a rehearsal saw there."""
    ends_the_run: bool = False
    """Otherwise a job that ran must run on."""
    writes_late: bool = False
    """After the collection of garbage, which is then left to the next."""


def victims(rig):
    found = {}
    for pid in rig.on(rig.host):
        for name, matches in _IS.items():
            if matches(pid, words_of(pid)):
                found.setdefault(name, pid)
    return found


def _kill(*pids):
    found = list(filter(None, map(Process.find, filter(None, pids))))
    for process in found:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not any(process.alive() for process in found), PATIENCE, "the kill")
    return (lambda: True) if found else None


@contextlib.contextmanager
def _killing(name, rig, watcher):
    def strike(pid):
        own = {"worker": pid, "shim": rig.shim.process.pid}
        return _kill(own.get(name) or victims(rig).get(name))

    yield strike


@contextlib.contextmanager
def _killing_agent(with_worker, rig, watcher):
    def strike(pid):
        agent = rig.host.agent
        agent.kill()
        if _kill(with_worker and pid):
            rig.run_ahead(0.5)
        agent.start(wait=False)
        return lambda: True

    yield strike
    rig.host.agent.wait_ready()


@contextlib.contextmanager
def _killing_criu(rig, watcher):
    """That thaws the job, which has a stage to take before the worker looks again."""

    def strike(pid):
        struck = _kill(victims(rig).get("CRIU"))
        rig.run_ahead(0.5)  # It may be wrecked, or not yet restored.
        return struck

    yield strike


@contextlib.contextmanager
def _losing_power(rig, watcher):
    """The host's processes, memory and /run go, and so does all that either disk has not synced."""

    def strike(pid):
        host = rig.host
        for each in (doomed := rig.on(host)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(each, signal.SIGSTOP)
        _kill(*doomed, *rig.on(host))
        host.agent.kill()
        rig.store.lose_power()
        rig.home.lose_power()
        for folder in ("run/reprise/runs", "tmp"):
            rig.wipe(host, folder)
        host.agent.start()
        return lambda: True

    yield strike


@contextlib.contextmanager
def _killing_before_power_loss(rig, watcher):
    """A checkpoint that is committed after its job has ended must be as durable as any."""
    with _killing("shim", rig, watcher) as kill, _losing_power(rig, watcher) as cut_power:
        yield kill
        rig.await_rest()
        cut_power(None)


@contextlib.contextmanager
def _troubling_store(trouble, rig, watcher):
    """It has struck once a call of the process that was at the step has failed."""
    with contextlib.ExitStack() as stack:

        def strike(pid):
            trouble(rig, watcher, stack)
            return lambda: pid in watcher.failed

        for host in rig.hosts if trouble is _stall else ():
            host.path(tripwire.IMPATIENT).touch()
            stack.callback(host.path(tripwire.IMPATIENT).unlink)
        yield strike


def _fill(rig, watcher, stack):
    rig.store.fill()
    stack.callback(rig.store.make_room)


def _unmount(rig, watcher, stack):
    """What shows is the empty folder that it was mounted on."""
    rig.host.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", rig.store.folder])
    stack.callback(rig.host.run, ["umount", "--lazy", rig.store.folder])


def _fail(rig, watcher, stack):
    stack.callback(setattr, watcher, "on_store", watcher.on_store)
    watcher.on_store = lambda: tripwire.FAIL


def _stall(rig, watcher, stack):
    """As on a hard NFS mount, the calls that were given up on are carried out in the end."""
    mended = threading.Event()
    stack.callback(mended.set)
    watcher.on_store = lambda: mended.wait() and tripwire.GO_ON


@contextlib.contextmanager
def _rival(rig, watcher):
    """The host falls silent, another copy takes over, and then the host wakes."""
    old, taken_over = rig.shim, []

    def strike(pid):
        old.host.agent.process.send_signal(signal.SIGSTOP)
        try:
            rig.restore()
            taken_over.append(rig.record())
        finally:
            old.host.agent.process.send_signal(signal.SIGCONT)
        return lambda: True

    yield strike
    for record in taken_over:
        runs = old.host.path("/run/reprise/runs")

        def gone(record=record, runs=runs):
            empty = not os.listdir(runs)
            assert rig.record() == record, "the copy that was superseded has committed"
            return empty

        wait_until(gone, PATIENCE, "the old copy to be gone")
        assert old.wait() in (85, 125), old.said


def _where(pattern):
    return lambda step, present: bool(re.match(pattern, step))


def _with(*victims):
    return lambda step, present: present >= set(victims)


def _while_dumped(step, present):
    return present >= {"job", "CRIU"} and "store:" not in step


def _of_store(trouble, actions):
    applies = _where(rf"\w+: store: ({actions})")
    return Fault(partial(_troubling_store, trouble), applies, writes_late=trouble is _stall)


FAULTS = {
    "kill the shim": Fault(partial(_killing, "shim"), _with("shim"), ends_the_run=True),
    "kill the agent": Fault(partial(_killing_agent, False)),
    "kill the worker": Fault(partial(_killing, "worker"), _where("worker")),
    "kill the agent and the worker": Fault(
        partial(_killing_agent, True), _where("worker: (?!store|pass)")
    ),
    "kill CRIU": Fault(_killing_criu, _with("CRIU")),
    "kill the CUDA helper": Fault(partial(_killing, "CUDA helper"), _with("CUDA helper")),
    "kill the job": Fault(partial(_killing, "job"), _while_dumped, ends_the_run=True),
    "fill the store": _of_store(_fill, "write"),
    "stall the store": _of_store(_stall, ""),
    "cut the store off": _of_store(_fail, ""),
    "unmount the store": _of_store(_unmount, "write|read"),
    "kill the shim, then cut the power": Fault(
        _killing_before_power_loss, _where("worker: begin (capture|commit)"), ends_the_run=True
    ),
    "cut the power": Fault(_losing_power, ends_the_run=True),
    RIVAL: Fault(
        _rival, _where("worker: (store: (write|sync a record)|begin|note|end)"), writes_late=True
    ),
}
