"""The checks. Each yields what it finds as it goes, so that a failure keeps what came before."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import collectives
from machine import Machine, bare_gpus
from outcomes import CannotRun, Failed, Report
from questions import QUESTIONS
from training import Training

from reprise_agent.gpu.holders import find_holders

LIMIT = 100
"""Seconds for one check, so that one that hangs leaves time for the others."""
LIMIT_PER_GIGABYTE = 6
LIMIT_PER_CUT = 8
TIDY_SECONDS = 15
TRAININGS = {"training": [], "workers": ["--workers=2"], "monitor": ["--monitor"]}
CRIU_ARGUMENTS = ["--no-default-config", "--manage-cgroups=ignore", "--file-locks", "--ext-unix-sk"]


@contextlib.contextmanager
def compared(machine, name, *options):
    """A job that must print what an uninterrupted one does, from a single start."""
    with (
        Training(machine, f"{name}-uninterrupted", *options) as reference,
        Training(machine, name, *options) as job,
    ):
        reference.start_bare()

        def begin(start):
            start()
            reference.finish()  # Before any checkpoint, so that the job has the GPU to itself.
            return job.reach(1)

        yield job, begin
        if (output := job.finish()) != (expected := reference.read("out")):
            raise Failed(f"It printed\n{output}and an uninterrupted run printed\n{expected}")
        if len(job.read("starts").split()) != 1:
            raise Failed("It started again from zero.")


def holdings(pid):
    found = {}
    for holder in find_holders([pid]):
        found = {"open": sorted({*holder.descriptors.values()}), "mapped": {**holder.mapped_bytes}}
    return found


def driver(machine):
    """Off the GPU and back, with neither Reprise nor CRIU."""
    with compared(machine, "driver") as (job, begin):
        pid = begin(job.start_bare).process.pid
        yield "PyTorch trains on", job.read("starts").strip()
        yield "devices before", holdings(pid)
        seconds = machine.cuda(pid, "lock", "checkpoint")
        yield "devices once checkpointed", holdings(pid)
        yield "seconds", seconds | machine.cuda(pid, "restore", "unlock")


def round_trip(machine):
    """The same through Reprise's GPU steps, which need no privilege."""
    seconds = {}

    @contextlib.contextmanager
    def phase(name):
        started = time.monotonic()
        yield
        seconds[name] = time.monotonic() - started

    with compared(machine, "round-trip") as (job, begin):
        pid = begin(job.start_bare).process.pid
        gpus = bare_gpus()
        yield "bytes on the GPU", gpus.memory_in_use([pid])
        with gpus.suspended(lambda: [pid], lambda text: None, phase) as suspension:
            if not suspension.state.cuda_pids:
                raise Failed("Reprise did not see that the job uses CUDA.")
            if left := gpus.memory_in_use([pid]):
                raise Failed(f"The job still has {left} bytes on the GPU.")
        yield "seconds", seconds


def training(machine, name):
    """A checkpoint that the job outlives, one that ends it, and a restore."""
    with compared(machine, name, *TRAININGS[name]) as (job, begin):
        yield "checkpoint", on_gpu(begin(job.start).checkpoint())
        yield "stop", on_gpu(job.reach(2).stop())
        yield "restore", job.restore()
    if name == "monitor":
        yield "NVML's result at each step", job.read("nvml").split()


def on_gpu(checkpoint):
    if "gpu-checkpoint" not in checkpoint["phases"]:
        raise Failed("Reprise did not see that the job uses CUDA.")
    return checkpoint["phases"]


def reprise_times(machine, gigabytes):
    with Training(machine, f"reprise-{gigabytes:g}", f"--bytes={gigabytes * 1e9:.0f}") as job:
        job.start().reach(1)
        os.sync()
        checkpoint = job.stop()
        yield "stop", on_gpu(checkpoint) | {"total": checkpoint["seconds"]}
        yield "bytes", {"image": checkpoint["logical_bytes"], "stored": checkpoint["stored_bytes"]}
        for path in machine.store.rglob("packs/*"):  # So that the restore reads the disk.
            with contextlib.suppress(OSError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        phases = job.restore()
        yield "restore", phases | {"total": sum(phases.values())}
        job.finish()


def plain_times(machine, gigabytes):
    """The driver's calls, then `criu dump` and a sync, to the disk that holds Reprise's store."""
    with Training(machine, f"plain-{gigabytes:g}", f"--bytes={gigabytes * 1e9:.0f}") as job:
        pid = job.start_bare().reach(1).process.pid
        machine.store.mkdir()
        os.sync()
        seconds = machine.cuda(pid, "lock", "checkpoint")
        yield "stop", seconds
        folders = [f"--images-dir={machine.store}", f"--libdir={machine.store}"]
        for name, argv in {
            "dump": [*machine.criu.command, "dump", f"--tree={pid}", *folders, *CRIU_ARGUMENTS],
            "sync": ["sync", "--file-system", machine.store],
        }.items():
            started = time.monotonic()
            machine.run(*argv)
            seconds[name] = time.monotonic() - started
        seconds["total"] = sum(seconds.values())


def times(machine, report, sizes):
    """Each size is tried only if, going by the last, there is time for it."""
    last = {}

    def timed(contender, gigabytes):
        shutil.rmtree(machine.store, ignore_errors=True)
        machine.require_room(gigabytes * 1e9)
        if (needed := last.get(contender, 0) * gigabytes) > report.seconds_left:
            cure = f"Run it with --only times --gigabytes {gigabytes:g}."
            raise CannotRun(f"It would take about {needed:.0f} s, which are not left. {cure}")
        totals = []
        for label, found in contender(machine, gigabytes):
            totals.append(found)
            yield label, found
        # Below a few gigabytes the fixed costs would pass for a rate.
        last[contender] = sum(each.get("total", 0) for each in totals) / max(gigabytes, 4)

    def beside_reprise(gigabytes):
        yield from (found := dict(timed(plain_times, gigabytes))).items()
        if ours := report.checks[f"reprise-{gigabytes:g}GB"]["found"].get("stop"):
            yield "Reprise's stop, to this", ours["total"] / found["stop"]["total"]

    rootless = "Plain CRIU needs root." if os.geteuid() else ""
    for size in sorted(set(sizes)):
        limit = LIMIT + LIMIT_PER_GIGABYTE * size
        report.run(f"reprise-{size:g}GB", timed(reprise_times, size), limit, machine.lacks)
        report.run(f"plain-{size:g}GB", beside_reprise(size), limit, machine.lacks or rootless)


def without_criu(only, cuts):
    yield from QUESTIONS.items() if "questions" in only else ()
    checks = {
        "driver": driver,
        "round-trip": round_trip,
        "gate": partial(collectives.gate, cuts=cuts),
    }
    yield from ((name, check) for name, check in checks.items() if name in only)


def main(work, python, deadline, only, gigabytes, cuts, report, **_):
    machine, folder = Machine(Path(work), python), Path(report).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.json").touch()
    except OSError as error:
        sys.exit(f"Cannot write to {folder}: {error.strerror}. Name another with --report.")
    report = Report(folder / "report.json", deadline - TIDY_SECONDS)
    try:
        report.run("machine", machine.describe(), 30)
        for name, check in without_criu(only, cuts):
            report.run(name, check(machine), LIMIT + LIMIT_PER_CUT * cuts * (name == "gate"))
        if {*only} - {"questions", "driver", "round-trip", "gate"}:
            report.run("criu", machine.set_up_criu(), 60)
        if machine.lacks:
            report.run("doctor", machine.consult_doctor(), 30)
        rootless = "Without root, CRIU cannot save what processes share." if os.geteuid() else ""
        for name in (name for name in collectives.JOBS if name in only):
            check = collectives.under_reprise(machine, name, cuts)
            report.run(name, check, LIMIT + LIMIT_PER_CUT * cuts, machine.lacks or rootless)
        for name in (name for name in TRAININGS if name in only):
            excuse = machine.lacks or (rootless if name == "workers" else "")
            report.run(name, training(machine, name), LIMIT, excuse)
        if "times" in only:
            times(machine, report, gigabytes)
    finally:
        subprocess.run(["tar", "-czf", folder / "logs.tar.gz", "-C", work, "logs"], timeout=10)
    return report.conclude()


if __name__ == "__main__":
    try:
        sys.exit(main(**json.loads(sys.argv[1])))
    except KeyboardInterrupt:
        sys.exit(130)
