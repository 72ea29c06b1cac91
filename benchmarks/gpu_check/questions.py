"""What NVIDIA's documentation leaves open. A check fails only if Reprise relies on the answer."""

import contextlib
import subprocess
import time
from pathlib import Path

from machine import bare_gpus, no_phase, spawn
from outcomes import Failed
from preemption import preemption

from reprise_agent.gpu.addresses import devices, exposed, occupied, without
from reprise_agent.gpu.bindings import Bindings
from reprise_agent.gpu.callers import Callers
from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.driver import CudaState
from reprise_agent.gpu.errors import Wrecked
from reprise_agent.gpu.holders import find_holders
from reprise_core.linux import processes
from reprise_proto.errors import RepriseError

SMALL = 16 << 20
ROUND_TRIPS = 8


class Subject(subprocess.Popen):
    def __init__(self, machine, kind, size=SMALL, *, wait=True, env=None):
        argv = [machine.python, machine.work / "subject.py", kind, str(size)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(argv, text=True, bufsize=1, env=machine.env | (env or {}), **pipes)
        self.stdout.readline()
        self.results = wait and self.stdout.readline().split()

    def __exit__(self, *details):
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            super().__exit__(*details)

    def expect_whole(self):
        """Returns its GPU's place on the PCI bus."""
        self.results = self.results or self.stdout.readline().split()
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write("\n")
        verdict, _, bus = self.stdout.readline().partition(" ")
        if verdict != "whole":
            raise Failed(f"The process {'has damaged memory' if verdict else 'has died'}.")
        return bus.strip()

    def round_trip(self):
        with bare_gpus().suspended(lambda: [self.pid], lambda text: None, no_phase) as suspension:
            return bool(suspension.state.cuda_pids)


@contextlib.contextmanager
def calling():
    with Callers(spawn) as callers:
        yield lambda call, pid, seconds=30, **more: Bindings(callers).call(
            call, [pid], Deadline(seconds), **more
        )[pid]


def traces(machine):
    """What a process keeps once it is checkpointed."""
    with Subject(machine, "plain") as subject:
        machine.cuda(subject.pid, "lock", "checkpoint")
        own = {name[8:-1] for name in processes.descriptors(subject.pid).values()}
        rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
        yield "sockets", [row[-1] for row in rows if row[6] in own]
        yield "shared memory", " ".join(processes.status(subject.pid)["RssShmem"])
        yield "devices", [*(each.descriptors for each in find_holders([subject.pid]))]
        machine.cuda(subject.pid, "restore", "unlock")
        subject.expect_whole()


def reservations(machine):
    """Which addresses of its devices the driver leaves free, and whether it comes back to them."""
    with Subject(machine, "plain") as subject:
        for number in range(1, 4):
            before = devices(subject.pid)
            machine.cuda(subject.pid, "lock", "checkpoint")
            left = exposed(subject.pid, before, frozen=False)
            used = occupied(subject.pid, left)
            machine.cuda(subject.pid, "restore", "unlock")
            found = {
                "of devices": before,
                "not reserved": left,
                "of those, used by the driver": used,
                "of those, without a device after the restore": without(left, devices(subject.pid)),
            }
            sizes = {what: sum(b - a for a, b in ranges) for what, ranges in found.items()}
            yield f"bytes at checkpoint {number}", sizes
            yield f"not reserved at checkpoint {number}", [f"{a:x}-{b:x}" for a, b in left]
        subject.expect_whole()


def killed_caller(machine):
    size = min(4 << 30, machine.inventory.devices[0].free_bytes // 2)
    with Subject(machine, "plain", size) as subject, calling() as call:
        call("lock", subject.pid)
        yield "the checkpoint, cut short", str(call("checkpoint", subject.pid, 0.05))
        state = call("state", subject.pid)
        yield "the next answer is in step", state.ok and state.value == CudaState.CHECKPOINTED
        call("restore", subject.pid), call("unlock", subject.pid)
        subject.round_trip()
        subject.expect_whole()


def failed_start(machine):
    with Subject(machine, "hidden") as subject, calling() as call:
        yield "cuInit", subject.results[0]
        yield "it has a restore thread", call("thread", subject.pid).ok
        if any(holder.mapped_bytes for holder in find_holders([subject.pid])):
            raise Failed("It has devices mapped, so Reprise would take it for a CUDA process.")
        yield "its lock", str(call("lock", subject.pid))
        with contextlib.suppress(subprocess.TimeoutExpired):
            subject.wait(1)
        yield "the lock killed it", subject.poll() is not None


def starting(machine):
    """Checkpoints of a process that is in cuInit, or is making its context."""
    outcomes = []
    for number in range(ROUND_TRIPS):
        with Subject(machine, "plain", wait=False) as subject:
            time.sleep(0.03 * number)
            try:
                outcomes.append("saved" if subject.round_trip() else "too early")
            except Wrecked:
                raise
            except RepriseError as error:
                outcomes.append(error.what)
            subject.expect_whole()
    yield "outcomes", outcomes


def busy_threads(machine):
    with Subject(machine, "busy") as subject:
        seconds = []
        for _ in range(ROUND_TRIPS):
            started = time.monotonic()
            subject.round_trip()
            seconds.append(time.monotonic() - started)
            subject.expect_whole()
        yield "seconds for each round trip", seconds
    overrun = 0
    for _ in range(ROUND_TRIPS // 2):
        with Subject(machine, "busy") as subject:
            before = devices(subject.pid)
            machine.cuda(subject.pid, "lock", "checkpoint")
            overrun += bool(occupied(subject.pid, before))
    yield "a thread took an address when none was frozen", f"{overrun} of {ROUND_TRIPS // 2} times"


def bus_after_a_move(machine):
    uuids = [device.uuid for device in machine.inventory.devices]
    if len(uuids) < 2:
        yield "not asked", "there is one GPU"
        return
    with Subject(machine, "plain", env={"CUDA_VISIBLE_DEVICES": uuids[0]}) as subject:
        yield "before", subject.expect_whole()
        with calling() as call:
            call("lock", subject.pid), call("checkpoint", subject.pid)
            moves = dict(zip(uuids, [*uuids[1:], uuids[0]], strict=True))
            if not (reply := call("restore", subject.pid, moves=moves)).ok:
                raise Failed(f"The restore onto the next GPU gave {reply}.")
            call("unlock", subject.pid)
        yield "after", subject.expect_whole()


QUESTIONS = {
    "traces": traces,
    "reservations": reservations,
    "killed-caller": killed_caller,
    "failed-start": failed_start,
    "starting": starting,
    "busy-threads": busy_threads,
    "preemption": preemption,
    "move": bus_after_a_move,
}
