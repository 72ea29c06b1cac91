"""How soon `reprise --help` answers, and how much memory a shim holds for the life of its job."""

import argparse
import os
import resource
import select
import statistics
import subprocess
import time

from benchmarks.meters import compare, row
from testbed import Cluster
from tests.desk import PATIENCE, PRODUCT, REPRISE, stages
from tests.slurm.batch import STAGES, new_desk, reprise_submit

HELP_SECONDS = 0.2
SHIM_MEGABYTES = 60
PYTHON = next(PRODUCT.glob("bin/_python"), PRODUCT / "bin/python")  # A bundle's, or a venv's.


def seconds(*argv):
    """By the clock, and of CPU time."""
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
    ended, after = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    return ended - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_help(runs):
    commands = ((REPRISE, "--help"), (PYTHON, "-I", "-c", ""))
    rounds = [[seconds(*argv) for argv in commands] for _ in range(runs + 1)]
    ours, bare = zip(*rounds[1:], strict=True)
    for place, clock in enumerate(("by the clock", "CPU time")):
        figures = [[each[place] for each in side] for side in (ours, bare)]
        compare(f"`reprise --help`, {clock}", *figures, "s")
    return statistics.median(clock for clock, _ in ours)


def peak_megabytes(status):
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def empty_python():
    argv = (PYTHON, "-I", "-c", "print(open('/proc/self/status').read())")
    return peak_megabytes(subprocess.check_output(argv, text=True))


def shim(cluster, verb):
    """The one process of that verb, on any of the site's hosts."""
    (pid,) = cluster.login.run(["pgrep", "--full", f"bin/_reprise {verb}"]).stdout.split()
    return peak_megabytes(cluster.login.path(f"/proc/{pid}/status").read_text())


def by_hand(cluster):
    desk = new_desk(cluster).at(cluster.nodes[0])
    for stage in range(2):
        running = desk.start(stages(3)).wait_for(f"stage {stage}")
        desk.checkpoint()
        yield shim(cluster, "run")
        running.evict()
        desk.write(f"go-{stage}")


def at_a_terminal(cluster):
    """The restore is slowed, so that the shim draws its progress bar."""
    desk = new_desk(cluster).at(cluster.nodes[0])
    desk.start(stages(3)).wait_for("stage 0").evict()
    desk.write("go-0")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        slow = desk.start(stages(3), "--max-bandwidth=1MB/s", env={"TERM": "xterm"}, stderr=stderr)
        assert b"restoring" in (said := _until(shown, b"continuing")), said
        slow.wait_for("stage 1")
        yield shim(cluster, "run")
        desk.write("go")
        slow.expect(0)


def _until(stream, word):
    said = b""
    while word not in said:
        assert select.select([stream], [], [], PATIENCE)[0], said
        said += stream.read(1 << 16)
    return said


def in_slurm(cluster):
    job = reprise_submit(cluster, STAGES, "--time=10", "--grace=20s").wait_for("stage 0")
    yield shim(cluster, "sbatch")
    job.run_out_of_time()
    job.continued()
    yield shim(cluster, "sbatch")
    job.finishes(restarts=1)


SHIMS = {
    "`reprise run`": by_hand,
    "`reprise run`, after a progress bar": at_a_terminal,
    "`reprise sbatch`": in_slurm,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30, help="of `reprise --help`")
    row("Figure", "Reprise", "An empty Python", "Ratio", "")
    answer, peaks = time_help(parser.parse_args().runs), []
    with Cluster(REPRISE) as cluster:
        for name, scenario in SHIMS.items():
            peaks.append(max(scenario(cluster)))
            compare(f"Peak memory of {name}", peaks[-1:], [empty_python()], "MB")
    print(f"\n`--help` under {HELP_SECONDS} s:", "met" if answer < HELP_SECONDS else "MISSED")
    print(f"A shim under {SHIM_MEGABYTES} MB:", "met" if max(peaks) < SHIM_MEGABYTES else "MISSED")


if __name__ == "__main__":
    main()
