"""The checks that time a stop and a restore."""

import os
import shutil
import signal

from outcomes import LIMIT, CannotRun
from training import Training, on_gpu

LIMIT_PER_GIGABYTE = 6
THREADS = (1, 2, 4, 8, 16)
CRIU_ARGUMENTS = ["--no-default-config", "--manage-cgroups=ignore", "--file-locks", "--ext-unix-sk"]


def threads(machine, gigabytes):
    """GB/s of the dump and of the restore, without the driver's part, on that many cores."""
    shutil.rmtree(machine.store, ignore_errors=True)
    machine.require_room(gigabytes * 1e9)
    with Training(machine, "threads", f"--bytes={gigabytes * 1e9:.0f}") as job:
        size = job.start().reach(1).stop()["logical_bytes"] / 1e9
        for count in (count for count in THREADS if count <= len(os.sched_getaffinity(0))):
            job.settings = {"encoders": count, "restore_cores": count}
            machine.forget_store()
            restore = job.restore()["restore"]
            for path in machine.store.rglob("packs/*"):  # So that the stop has nothing to share.
                path.unlink()
            os.sync()
            stop = sum(s for name, s in on_gpu(job.stop()).items() if not name.startswith("gpu"))
            yield f"GB/s on {count}", {"stop": size / stop, "restore": size / restore}
        job.restore()
        job.finish()


def reprise_times(machine, gigabytes):
    with Training(machine, f"reprise-{gigabytes:g}", f"--bytes={gigabytes * 1e9:.0f}") as job:
        job.start().reach(1)
        os.sync()
        checkpoint = job.stop()
        yield "stop", on_gpu(checkpoint) | {"total": checkpoint["seconds"]}
        yield "bytes", {"image": checkpoint["logical_bytes"], "stored": checkpoint["stored_bytes"]}
        machine.forget_store()
        phases = job.restore()
        yield "restore", phases | {"total": sum(phases.values())}
        job.finish()


def plain_times(machine, gigabytes):
    """The driver's calls and plain CRIU, with a sync, on the disk that holds Reprise's store."""
    with Training(machine, f"plain-{gigabytes:g}", f"--bytes={gigabytes * 1e9:.0f}") as job:
        pid = job.start_bare().reach(1).process.pid
        machine.store.mkdir()
        os.sync()
        seconds = machine.cuda(pid, "lock", "checkpoint")
        yield "stop", seconds
        folders = [f"--images-dir={machine.store}", f"--libdir={machine.store}"]
        criu, arguments = machine.criu.command, [*folders, *CRIU_ARGUMENTS]
        seconds["dump"] = machine.timed(*criu, "dump", f"--tree={pid}", *arguments)
        seconds["sync"] = machine.timed("sync", "--file-system", machine.store)
        seconds["total"] = sum(seconds.values())
        job.process.wait()
        machine.forget_store()
        back = {"restore": machine.timed(*criu, "restore", "--restore-detached", *arguments)}
        try:
            back |= machine.cuda(pid, "restore", "unlock")
            yield "restore", back | {"total": sum(back.values())}
        finally:
            os.kill(pid, signal.SIGKILL)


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
        for step in ("stop", "restore"):
            if ours := report.checks[f"reprise-{gigabytes:g}GB"]["found"].get(step):
                yield f"Reprise's {step}, to this", ours["total"] / found[step]["total"]

    rootless = "Plain CRIU needs root." if os.geteuid() else ""
    for size in sorted(set(sizes)):
        limit = LIMIT + LIMIT_PER_GIGABYTE * size
        report.run(f"reprise-{size:g}GB", timed(reprise_times, size), limit, machine.lacks)
        report.run(f"plain-{size:g}GB", beside_reprise(size), limit, machine.lacks or rootless)
