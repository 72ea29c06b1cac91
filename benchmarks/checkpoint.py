"""Checkpoints and restores of a PyTorch training job, through a site agent. Needs root."""

import argparse
import os
import shutil
import time
from contextlib import ExitStack
from functools import cached_property

from benchmarks import stages
from benchmarks.contenders import Plain, Reprised
from benchmarks.floor import disk_seconds
from benchmarks.meters import AgentMeter, ThreadMeter, compare, row, spread
from reprise_agent.image.folder import job_prefix
from reprise_agent.image.manifest import PACKS
from reprise_agent.linux.credentials import User
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import delete_all
from testbed import Site
from tests.desk import REPRISE
from tests.storage.s3 import S3

CAP = 100
TENFOLD = {"processes": 100, "threads": 400, "files": 1000, "memory": 1.6}
SETTLE_SECONDS = 2
"""After a start, for the agent to have its next worker loaded, as it has in any real run."""


class Bench:
    def __init__(self, site, gigabytes, runs):
        self.runs = range(runs)
        self.gigabytes = gigabytes
        self.jobs = ExitStack()
        self.site = site
        self.host = site.hosts["node"]

    def plain(self):
        return self._ending(Plain(self.host, self.gigabytes))

    def reprised(self, *flags, method="full"):
        command = "trainer.py", self.gigabytes, method
        return self._ending(Reprised(self.site, self.host, command, *flags))

    def hoard(self, kind, count):
        return self._ending(Reprised(self.site, self.host, ("hoard.py", kind, count)))

    @cached_property
    def nonzero_bytes(self):
        plain = self.plain()
        plain.stop()
        return plain.nonzero_bytes()

    def _ending(self, job):
        self.jobs.callback(job.end)
        return job


def local(bench, meter):
    """Stop and restore on the local disk, in turns with plain CRIU."""
    plain, ours = bench.plain(), bench.reprised()
    stops, restores = {plain: [], ours: []}, {plain: [], ours: []}
    floors = []
    for run in [-1, *bench.runs]:  # The first warms the machine up.
        ours.drop_checkpoints()
        for job in (plain, ours) if run % 2 else (ours, plain):
            time.sleep(SETTLE_SECONDS if job is ours else 0)
            stops[job].append(job.stop())
            restores[job].append(job.restore())
        floors.append(disk_seconds(plain.desk.folder, sum(ours.files().values())))
    stop, restore = stops[ours][1:], restores[ours][1:]
    writes, reads = zip(*floors[1:], strict=True)
    target = 0.8 if bench.gigabytes >= 1 else 1
    compare("Signal to durable, to `criu dump` + sync", stop, stops[plain][1:], "s", target)
    compare("Signal to durable, to the disk's write", stop, writes, "s", None)
    compare("Restore, to `criu restore`", restore, restores[plain][1:], "s", 1.2)
    compare("Restore, to the disk's read", restore, reads, "s", None)
    bench.nonzero_bytes = plain.nonzero_bytes()


def start_up(bench, meter):
    """Of a restore, on a node whose agent was idle."""
    job, seconds = bench.reprised(), []
    for _ in bench.runs:
        job.stop()
        time.sleep(SETTLE_SECONDS)
        seconds.append(job.start_up())
    compare("From the command to the first byte read", seconds, [0.2], "s", 1)


def serial(bench, meter):
    """What more cores would not shorten. Its inverse is the ceiling of a large node."""
    job, threads = bench.reprised(), ThreadMeter(os.getpid())
    found = {job.stop: [], job.restore: []}
    for _ in bench.runs:
        job.drop_checkpoints()
        for action, busiest in found.items():
            time.sleep(SETTLE_SECONDS)
            busiest.append(threads.busiest(action))
    (plain := bench.plain()).stop()
    gigabytes = plain.nonzero_bytes() / 1e9
    for action, busiest in found.items():
        names = ", ".join(sorted({name for _, name in busiest}))
        seconds = [used / gigabytes for used, _ in busiest]
        compare(f"Busiest thread of a {action.__name__} ({names})", seconds, [0.15], "s/GB", 1)
    for what, seconds in stages.gil_per_gigabyte(plain.largest_image(), bench.runs).items():
        compare(f"The GIL in a {what}", seconds, [0.15], "s/GB", 1)


def tenfold(bench, meter):
    """Whether cost grows faster than the job."""
    for kind, count in TENFOLD.items():
        stops, restores, peaks = {}, {}, {}
        for size in (count, 10 * count):
            with bench.jobs:
                job, meter.peak_bytes = bench.hoard(kind, size), 0
                for _ in bench.runs[:3]:
                    job.drop_checkpoints()
                    for action, seconds in ((job.stop, stops), (job.restore, restores)):
                        time.sleep(SETTLE_SECONDS)
                        seconds.setdefault(size, []).append(action())
                peaks[size] = [meter.peak_bytes / 1e6]
        what = f"{kind} {10 * count:g}, to {count:g}"
        for title, figures, unit in (("Stop", stops, "s"), ("Restore", restores, "s")):
            compare(f"{title}: {what}", figures[10 * count], figures[count], unit, 10)
        compare(f"Peak memory: {what}", peaks[10 * count], peaks[count], "MB")


def capped(bench, meter):
    """Stop with a cap on the store."""
    seconds, stored = [], []
    for _ in bench.runs:
        with bench.jobs:
            job = bench.reprised(f"--max-bandwidth={CAP}MB/s")
            seconds.append(job.stop())
            stored.append(sum(job.files().values()) / 1e6)
    least = [megabytes / CAP for megabytes in stored]
    compare(f"Signal to durable at {CAP} MB/s, to stored bytes / cap", seconds, least, "s", 1.1)
    compare("Bytes stored, to non-zero pages", stored, [bench.nonzero_bytes / 1e6], "MB", 0.85)


def freeze(bench, meter):
    """A whole checkpoint to a capped store that lets the job go on."""
    job, taken = bench.reprised(f"--max-bandwidth={CAP}MB/s"), []
    for _ in bench.runs:
        job.drop_checkpoints()
        taken.append(job.checkpoint())
    frozen, uploads = [one.freeze for one in taken], [one.seconds for one in taken]
    compare(f"Freeze at {CAP} MB/s, to the upload", frozen, uploads, "s", 0.2)


def second(bench, meter):
    """What a checkpoint adds to the one before it."""
    for title, method, order, must in (
        ("5% changed", "full", "scribble", 0.1),
        ("a step of full training", "full", "train", None),
        ("a step of LoRA", "lora", "train", None),
    ):
        with bench.jobs:
            job, firsts, seconds = bench.reprised(method=method), [], []
            for _ in bench.runs:
                job.drop_checkpoints()
                firsts.append(job.checkpoint().megabytes)
                job.tell(order)
                seconds.append(job.checkpoint().megabytes)
        compare(f"Second checkpoint after {title}, to the first", seconds, firsts, "MB", must)


def idle(bench, meter):
    """The agent and its workers between two checkpoints."""
    bench.reprised("--every=1h").checkpoint()
    time.sleep(SETTLE_SECONDS)
    shares = [100 * meter.idle_share(10) for _ in bench.runs]
    compare("CPU between checkpoints, to one core", shares, [100], "%", 0.01)


def bucket(bench, meter):
    """Stop and restore, encrypted, with an S3 server that shares the machine's cores."""
    server = S3(bench.site, bench.host)
    bench.jobs.callback(shutil.rmtree, server.folder)
    bench.jobs.callback(server.kill)
    url, own_list = server.enlist(bench.site.config / "buckets.toml"), server.folder / "own.toml"
    store = open_store(
        server.enlist(own_list, server.relay.port, url=url), User.current(), own_list
    )
    job, stops, restores = bench.reprised("--store", url), [], []
    for _ in bench.runs:
        time.sleep(SETTLE_SECONDS)
        stops.append(job.stop())
        restores.append(job.restore())
        packs = job_prefix(job.desk.folder.stat().st_uid, job.desk.name) + PACKS
        delete_all(store, packs, store.list(packs))  # So that the next has nothing to share.
    row("Signal to durable, S3 on loopback", spread(stops, "s"), "", "", "")
    row("Restore, S3 on loopback", spread(restores, "s"), "", "", "")


def threads(bench, meter):
    """Which stage limits the speed."""
    plain = bench.plain()
    plain.stop()
    stages.report(plain.largest_image(), bench.runs)


SCENARIOS = {
    one.__name__: one
    for one in (local, start_up, serial, tenfold, capped, freeze, second, idle, bucket, threads)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, nargs="+", help="1.5, and `local` also at 0.5 and 5"
    )
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS)
    arguments = parser.parse_args()
    chosen = arguments.only or list(SCENARIOS)
    sizes = dict.fromkeys(arguments.gigabytes or [1.5], chosen)
    if not arguments.gigabytes and "local" in chosen:
        sizes |= {0.5: ["local"], 5: ["local"]}
    with Site(REPRISE) as site:
        meter = AgentMeter(site.add_host("node").agent.process.pid)
        for gigabytes, names in sizes.items():
            print(f"\nAbout {gigabytes:g} GB, median and range of {arguments.runs} runs:\n")
            row("Figure", "Reprise", "Baseline", "Ratio", "Target")
            row(*["---"] * 5)
            bench, meter.peak_bytes = Bench(site, gigabytes, arguments.runs), 0
            for name in names:
                with bench.jobs:
                    SCENARIOS[name](bench, meter)
            with bench.jobs:
                peak, image = meter.peak_bytes / 1e6, bench.nonzero_bytes / 1e6
            compare("Peak memory", [peak], [400], "MB", 1)
            row("Non-zero pages", f"{image:.0f} MB", "", "", "")


if __name__ == "__main__":
    main()
