"""The checks. Each yields what it finds as it goes, so that a failure keeps what came before."""

import contextlib
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import collectives
import libraries
from machine import Machine, bare_gpus
from outcomes import LIMIT, CannotRun, Failed, Report
from questions import QUESTIONS
from site_agent import ordinary_user
from speeds import threads, times
from training import Training, on_gpu

from reprise_agent.gpu.custom_storage import OLDEST_DRIVER
from reprise_agent.gpu.holders import find_holders
from reprise_agent.gpu.inventory import driver_branch

LIMIT_PER_CUT = 8
TIDY_SECONDS = 15
TRAININGS = {"training": [], "workers": ["--workers=2"], "monitor": ["--monitor"]}


@contextlib.contextmanager
def compared(machine, name, *options, **more):
    """A job that must print what an uninterrupted one does, from a single start."""
    with (
        Training(machine, f"{name}-uninterrupted", *options, **more) as reference,
        Training(machine, name, *options, **more) as job,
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


def training(machine, name, *options, **more):
    """A checkpoint that the job outlives, one that ends it, and a restore."""
    with compared(machine, name, *options, **more) as (job, begin):
        yield "checkpoint", on_gpu(begin(job.start).checkpoint())
        yield "stop", on_gpu(job.reach(2).stop())
        yield "restore", job.restore()
    if name == "monitor":
        yield "NVML's result at each step", job.read("nvml").split()


def library(machine, kind):
    try:
        machine.run(machine.python, "-c", libraries.KINDS[kind][1])
    except Failed as error:
        raise CannotRun(str(error).splitlines()[-1]) from None
    yield from training(machine, kind, kind, program="libraries.py")


def site(machine):
    """An ordinary user's job under a site agent, with a trial dump and a drill's copy."""
    with ordinary_user(machine) as user, compared(user, "site", "--workers=2") as (job, begin):
        begin(job.start)
        user.ask("doctor", job.name)
        yield "checkpoint", on_gpu(job.reach(2).checkpoint())
        yield "stop", on_gpu(job.reach(3).stop())
        yield "drill", user.ask("drill", "--stored", job.name)["verdict"]
        yield "restore", job.restore()


OTHER_JOBS = {"site": site} | {kind: partial(library, kind=kind) for kind in libraries.KINDS}


def custom_storage(machine, gigabytes):
    """The same as `training`, with no copy of GPU memory in the job's RAM."""
    machine.require_room(size := gigabytes * 1e9)
    with compared(machine, "custom-storage", f"--bytes={size:.0f}") as (job, begin):
        job.settings = {"gpu_custom_storage": True, "spool": machine.work}
        before = begin(job.start).peak_bytes()
        yield "checkpoint", on_gpu(job.checkpoint())
        if (grown := job.peak_bytes() - before) > size / 2:
            raise Failed(f"The job's memory grew by {grown} bytes.")
        yield "stop", on_gpu(job.reach(2).stop())
        yield "restore", job.restore()


def without_criu(only, cuts):
    yield from QUESTIONS.items() if "questions" in only else ()
    checks = {
        "driver": driver,
        "round-trip": round_trip,
        "gate": partial(collectives.gate, cuts=cuts),
    }
    yield from ((name, check) for name, check in checks.items() if name in only)


def run_jobs(machine, report, only, cuts):
    rootless = "Without root, CRIU cannot save what processes share." if os.geteuid() else ""
    if "shared-gpu" in only:
        report.run("shared-gpu", collectives.shared_gpu(machine), LIMIT, machine.lacks or rootless)
    for name in (name for name in collectives.JOBS if name in only):
        check = collectives.under_reprise(machine, name, cuts)
        report.run(name, check, LIMIT + LIMIT_PER_CUT * cuts, machine.lacks or rootless)
    for name in (name for name in TRAININGS if name in only):
        excuse = machine.lacks or (rootless if name == "workers" else "")
        report.run(name, training(machine, name, *TRAININGS[name]), LIMIT, excuse)
    for name in (name for name in OTHER_JOBS if name in only):
        report.run(name, OTHER_JOBS[name](machine), LIMIT, machine.lacks)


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
        run_jobs(machine, report, only, cuts)
        least = min(gigabytes)
        if (
            "custom-storage" in only
            and driver_branch(machine.inventory.driver_version) >= OLDEST_DRIVER
        ):
            report.run("custom-storage", custom_storage(machine, least), LIMIT, machine.lacks)
        if "threads" in only:
            size = min(4, max(gigabytes))
            report.run("threads", threads(machine, size), 2 * LIMIT, machine.lacks)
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
