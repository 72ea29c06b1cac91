"""Sixteen real jobs on sixteen agents, evicted at once into one store that degrades under load.

A job's deadline is the moment at which earliest-first at 85% of the budget would finish it, but no
less than `--shortest`. It is met if `reprise run` has exited 85 by then. Otherwise the job is
killed, as a scheduler would, which leaves its bandwidth to the others.
"""

import argparse
import bisect
import contextlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import strained_store
from testbed import Site, wait_until
from tests.desk import PYTHON, REPRISE, Desk

JOBS = 16
BUDGET = 100e6
MODES = {
    "unpaced": [],
    "capped": ["--max-bandwidth", str(BUDGET / JOBS)],
    "paced": ["--store-bandwidth", str(BUDGET)],
}
_INTERPRETER_BYTES = 4e6
_WINDOW = 2.0


@dataclass
class Result:
    transfers: list
    """Seconds since the start, and bytes."""
    ends: dict = field(default_factory=dict)
    """By job, of those that were in time."""

    def rates(self, window):
        """At each transfer, over the window that ends with it."""
        times = [at for at, _ in self.transfers]
        totals = [0, *itertools.accumulate(size for _, size in self.transfers)]
        return [
            (at, (totals[n + 1] - totals[bisect.bisect(times, at - window)]) / window)
            for n, at in enumerate(times)
        ]

    @property
    def peak(self):
        return max(rate for _, rate in self.rates(_WINDOW))

    @property
    def used(self):
        """From the signal to the last byte, so CRIU's start counts against it."""
        last = max(at for at, size in self.transfers if size > 16_000)
        return sum(size for _, size in self.transfers) / last


def scenario(seed, shortest):
    """Each job's megabytes and deadline."""
    sizes = [30, 40, 50, 60, 60, 80, 80, 100, 100, 120, 140, 160, 180, 200, 240, 300]
    random.Random(seed).shuffle(sizes)
    totals = itertools.accumulate(size * 1e6 + _INTERPRETER_BYTES for size in sizes)
    deadlines = [max(shortest, total / (0.85 * BUDGET)) for total in totals]
    return list(zip(sizes, deadlines, strict=True))


@contextlib.contextmanager
def mounted():
    """Gives the store and its log. The data lies in memory, so no disk has a say."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        backing, store, log = (Path(folder, name) for name in ("backing", "store", "log"))
        backing.mkdir()
        store.mkdir()
        with contextlib.ExitStack() as stack:
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", backing], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", backing])
            server = subprocess.Popen(
                [sys.executable, strained_store.__file__, backing, store, log]
            )
            stack.callback(server.wait)
            stack.callback(server.kill)
            stack.callback(subprocess.run, ["umount", "--lazy", store])
            wait_until(store.is_mount, 30, "the store to be mounted")
            yield store, log


def logged(log, since):
    entries = strained_store.ENTRY.iter_unpack(log.read_bytes())
    return sorted((at - since, size) for at, size in entries if at >= since)


def start(desks, jobs, flags):
    return [
        desk.start([PYTHON, "hoarder.py", str(size)], "--grace", f"{deadline}s", *flags)
        for desk, (size, deadline) in zip(desks, jobs, strict=True)
    ]


def settled(running):
    agents = [psutil.Process(job.host.agent.process.pid) for job in running]

    def spent():
        return sum(sum(p.cpu_times()[:2]) for agent in agents for p in agent.children())

    before = spent()
    time.sleep(1)
    return spent() == before


def evict(running, jobs, log):
    for job in running:
        job.wait_for("ready")
    wait_until(lambda: settled(running), 60, "the agents to load their workers")
    began, ends, waiting = time.monotonic(), {}, dict(enumerate(running))
    for job in running:
        job.process.terminate()
    while waiting:
        time.sleep(0.02)
        now = time.monotonic() - began
        for number, job in list(waiting.items()):
            if now > jobs[number][1]:
                job.process.kill()
            elif job.process.poll() is None:
                continue
            else:
                job.expect(85)
                ends[number] = now
            del waiting[number]
    return Result(logged(log, began), ends)


def restore(desks, jobs, flags, log):
    """All at once, each on another node. Every job must find its memory intact."""
    moved = [desk.at(other.host) for desk, other in zip(desks, desks[1:] + desks[:1], strict=True)]
    for desk in desks:
        desk.write("go")
    began = time.monotonic()
    for desk, job in zip(desks, start(moved, jobs, flags), strict=True):
        job.expect(0)
        assert (desk.read("out"), desk.read("starts")) == ("ready\nintact\n", "x")
    return Result(logged(log, began))


def plot(results, jobs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(results), 6), layout="constrained")
    axes = figure.subplots(2, len(results), sharex=True, sharey="row", squeeze=False)
    for (above, below), (mode, result) in zip(axes.T, results.items(), strict=True):
        times, rates = zip(*result.rates(0.5)[::20], strict=True)
        above.plot(times, [rate / 1e6 for rate in rates])
        above.axhline(BUDGET / 1e6, color="gray", linestyle="--")
        above.set(title=f"{mode}: {JOBS - len(result.ends)} of {JOBS} missed", ylim=(0, 135))
        for number, (_, deadline) in enumerate(jobs):
            colour = "tab:blue" if number in result.ends else "tab:red"
            below.barh(number, result.ends.get(number, deadline), color=colour)
            below.plot(deadline, number, "k|", markersize=12)
        below.set_yticks(range(JOBS), [f"{size} MB" for size, _ in jobs])
        below.set_xlabel("seconds since SIGTERM (| deadline, red: killed)")
    axes[0][0].set_ylabel("MB/s at the store (dashed: budget)")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shortest", type=float, default=15, help="a spot node's notice")
    parser.add_argument("--restore", action="store_true", help="also restore the paced jobs")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    jobs, results = scenario(arguments.seed, arguments.shortest), {}

    def tell(name, result, missed):
        shares = f"{result.peak / BUDGET:>12.0%} {result.used / BUDGET:>12.0%}"
        print(f"{name:<14} {missed:>6} {shares}", flush=True)

    with mounted() as (store, log), Site(REPRISE) as site:
        hosts = [site.add_host(f"n{number}") for number in range(JOBS)]
        print(f"{'':<14} missed  busiest 2 s  budget used")
        for mode in arguments.modes:
            desks = [Desk.new(host, ("alice", "bob")[n % 2]) for n, host in enumerate(hosts)]
            flags = ["--store", str(store), "--every", "never", *MODES[mode]]
            result = results[mode] = evict(start(desks, jobs, flags), jobs, log)
            tell(mode, result, JOBS - len(result.ends))
            if mode == "paced":
                slack = min(jobs[number][1] - end for number, end in result.ends.items())
                print(f"  the closest call had {slack:.1f} s to spare")
                if arguments.restore and len(result.ends) == JOBS:
                    tell("paced restore", restore(desks, jobs, flags, log), "")
    if arguments.plot:
        plot(results, jobs, arguments.plot)


if __name__ == "__main__":
    main()
