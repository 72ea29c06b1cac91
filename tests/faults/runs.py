"""One run: an operation, a fault at one of its steps, and the proof that nothing was lost."""

import contextlib
import re
import time
from functools import partial
from typing import NamedTuple

from reprise_proto.v1.record_pb2 import JobRecord
from testbed import wait_until
from tests.desk import PATIENCE
from tests.faults import faults
from tests.faults.faults import FAULTS, RIVAL
from tests.faults.rig import eventually
from tests.faults.tracer import CALL, TRACED_FROM, Tracer
from tests.faults.watcher import Watcher

_AFTER_A_STOP = "restore after a stop"
OPERATIONS = {
    "checkpoint": "checkpoint",
    "stop": "stop",
    "restore": "restore",
    _AFTER_A_STOP: "restore",
    "retention": "checkpoint",
    "finish": "finish",
    "GPU checkpoint": "checkpoint",
    "GPU restore": "restore",
}
"""And what sets each off."""
_COMMITTED = "worker: note outcome #1"
_RELEASED = "worker: CRIU is released #1"
_COLLECTING = "agent: collect garbage #1"
_LEAVES_WITH = {"stop": 85, "restore": 125}
_WRECKED = "Going back to its last checkpoint"
_NEVER_ALIKE = re.compile(r"(write|sync|of) a record|note outcome")
_LAST_TOO = re.compile(r"(write|read) a pack|note run|image pages")
"""Of any other step that repeats, only the first is taken."""
_MOST_STAGES = 60
_ECHO_SECONDS = 10
"""How long a store's trouble is left in place for a call to meet it."""


class Case(NamedTuple):
    operation: str
    step: str
    fault: str


def rehearse(rig, operation):
    """Its cases: every fault, at every step of an undisturbed run to which it applies."""
    seen = {}

    def note(step, pid):
        shim = {"shim"} if rig.shim.process.poll() is None else set()
        seen[step] = {*faults.victims(rig), *shim}
        if step == TRACED_FROM.get(operation):
            run.tracer.attach(faults.victims(rig).get("CRIU", pid))

    run = _Run(rig, operation)
    with run.watched(note):
        run.begin()
        wait_until(run.at_rest, PATIENCE, "the rehearsal")
    run.prove(ran_on=True)
    cases = [
        Case(operation, step, name)
        for step, present in seen.items()
        for name, fault in FAULTS.items()
        if fault.applies(step, present) and _is_new(operation, step, name, list(seen))
    ]
    calls = run.tracer.steps()
    inside = {
        "kill CRIU": calls[::11],
        "kill the worker": calls[::47],
        "kill the job": run.tracer.steps("CONT")[::2] + run.tracer.steps("INTERRUPT"),
    }
    return cases + [Case(operation, step, fault) for fault in inside for step in inside[fault]]


def _is_new(operation, step, fault, steps):
    """A stop begins and tidies up as any checkpoint does, and a GPU adds only its own steps."""
    if fault == RIVAL and operation not in ("checkpoint", "stop"):
        return False
    kind, number = step.split(" #")
    is_last = f"{kind} #{int(number) + 1}" not in steps
    if number != "1" and not (_NEVER_ALIKE.search(kind) or (is_last and _LAST_TOO.search(kind))):
        return False
    if operation in ("checkpoint", "retention"):
        return (steps.index(step) >= steps.index(_COLLECTING)) == (operation == "retention")
    if operation == _AFTER_A_STOP:
        return step.startswith("worker") and steps.index(step) >= steps.index(_RELEASED)
    if operation == "stop":
        begun = steps.index(step) >= steps.index("worker: begin commit #1")
        return begun and not re.search("garbage|delete|agent: store: read", step)
    if operation.startswith("GPU"):
        return "CUDA" in step or (fault == "kill the CUDA helper" and "store:" not in step)
    return True


def carry_out(rig, case):
    """Whether the fault struck. Either way, it raises unless all is well afterwards."""
    fault, step, proofs, reached = FAULTS[case.fault], case.step, [], []

    def at(name, pid):
        if name == step:
            reached.extend([*watcher.steps, name])
            proofs.append(strike(pid))
        elif name == TRACED_FROM.get(case.operation) and case.step.startswith(CALL):
            traced = faults.victims(rig).get("CRIU", pid)
            run.tracer.stop_at(traced, step, partial(watcher.take, pid=pid))

    run = _Run(rig, case.operation)
    if case.fault == RIVAL:
        rig.checkpoint()  # For the rival to continue from.
    with run.watched(at) as watcher, fault.inflicted(rig, watcher) as strike:
        run.begin()
        wait_until(
            lambda: watcher.errors or (step in watcher.steps if reached else run.at_rest()),
            PATIENCE,
            "the step",
        )
        step = None
        if not watcher.errors:
            wait_until(run.answered, PATIENCE, "the operation to end")
        deadline = time.monotonic() + _ECHO_SECONDS
        wait_until(lambda: not any(proofs) or proofs[0]() or time.monotonic() > deadline)
        struck = any(proofs) and proofs[0]()
    run.prove(ran_on=not (any(proofs) and fault.ends_the_run), committed=_COMMITTED in reached)
    if fault.writes_late and rig.garbage():
        rig.checkpoint()
    eventually(rig.garbage, "the garbage to go")
    rig.tidy()
    return struck


class _Run:
    def __init__(self, rig, operation):
        gpu, self._rig, self._kind = operation.startswith("GPU"), rig, OPERATIONS[operation]
        if not rig.shim or rig.gpu != gpu or rig.stage > _MOST_STAGES:
            rig.new_job(gpu)
        rig.advance()  # So that there is something to lose, and to roll back.
        self._host, self._runs_ahead = rig.host, operation == _AFTER_A_STOP
        if self._kind == "restore":
            rig.shim.evict() if operation == _AFTER_A_STOP else rig.shim.kill()
            rig.await_rest()
            self._host = rig.hosts[rig.host is rig.hosts[0]]
        if operation == "restore":  # As at a first visit. The other restores find an old one.
            self._host.path(rig.scratch).unlink(missing_ok=True)
        self._newest = rig.sequences()[0]
        self._heard = len(rig.shim.said) if self._kind != "restore" else 0

    @contextlib.contextmanager
    def watched(self, on_step):
        def at(step, pid):
            if self._runs_ahead and step == _RELEASED:
                self._rig.run_ahead(PATIENCE)
            on_step(step, pid)

        self._watcher = Watcher(self._host, at)
        self.tracer = Tracer(self._rig.site.logs / "strace")
        with contextlib.closing(self._watcher), contextlib.closing(self.tracer):
            yield self._watcher
        for error in self._watcher.errors:
            raise error

    def begin(self):
        rig = self._rig
        self._shim = rig.move() if self._kind == "restore" else rig.shim
        if self._kind == "checkpoint":
            self._asking = rig.ask()
        elif self._kind == "stop":
            self._shim.process.terminate()
        elif self._kind == "finish":
            rig.let_finish()

    @property
    def _said(self):
        """Since the operation began."""
        return self._shim.said[self._heard :]

    def answered(self):
        if self._kind == "checkpoint":
            return self._asking.poll() is not None
        said = self._said
        told = "continuing" in said if self._kind == "restore" else "not be checkpointed" in said
        told = told or _WRECKED in said
        return told or self._shim.process.poll() is not None

    def at_rest(self):
        if not self.answered():
            return False
        if self._shim.process.poll() is not None:
            return not any(self._host.path("/run/reprise/runs").iterdir())
        awaits_retention = self._kind == "checkpoint" and self._asking.returncode == 0
        return not awaits_retention or "agent: garbage is collected #1" in self._watcher.steps

    def prove(self, ran_on, committed=True):
        rig = self._rig
        if self._kind == "finish":
            self._prove_finish()
            return
        promised = self._kind != "restore" and committed
        promised = promised or (self._kind == "checkpoint" and self._asking.returncode == 0)
        if rig.shim is self._shim:
            self._continue(ran_on)
        else:
            rig.advance()
        promised = promised or self._shim.process.poll() == 85
        assert rig.sequences()[0] >= self._newest + promised, "a committed checkpoint is lost"
        assert "Traceback" not in self._shim.said, self._shim.said

    def _revived(self):
        """The kill of a job can make CRIU fail, and then passes for CRIU's doing."""
        return "continuing" in self._said and self._rig.copies()

    def _continue(self, ran_on):
        rig, shim = self._rig, self._shim
        if not ran_on:
            wait_until(lambda: shim.process.poll() is not None or self._revived(), PATIENCE)
            ran_on = shim.process.poll() is None
        if _WRECKED in self._said:  # What it wrote while it was damaged is about to be cut off.
            wait_until(lambda: "continuing" in self._said, PATIENCE, "the job to go back")
        if self._kind == "restore" and ran_on and shim.process.poll() is None:
            assert f"from checkpoint {self._newest}," in shim.said, shim.said
            rig.advance()
            return
        if ran_on and shim.process.poll() != _LEAVES_WITH.get(self._kind, "nothing"):
            rig.advance()
            shim.kill()
        rig.await_rest()
        rig.restore()
        rig.advance()

    def _prove_finish(self):
        """A job whose end was not recorded goes on from its checkpoint, and ends again."""
        rig = self._rig
        rig.await_rest()
        if rig.record().state != JobRecord.FINISHED:
            rig.allow()
            rig.restore()
            rig.advance()
            rig.finish()
        else:
            rig.check_finished()
        rig.new_job()
