"""Checkpoints and restores of a PyTorch training job, through a site agent. Needs root."""

import argparse
import time
from contextlib import ExitStack
from functools import cached_property

from benchmarks.contenders import Plain, Reprised
from benchmarks.meters import AgentMeter, compare, row
from testbed import Site
from tests.desk import REPRISE

SETTLE_SECONDS = 2
"""After a start, for the agent to have its next worker loaded, as it has in any real run."""


class Bench:
    def __init__(self, site, gigabytes, runs):
        self.runs = range(runs)
        self.gigabytes = gigabytes
        self.jobs = ExitStack()
        self._site = site
        self._host = site.hosts["node"]

    def plain(self):
        return self._ending(Plain(self._host, self.gigabytes))

    def reprised(self, *flags, method="full"):
        return self._ending(Reprised(self._site, self._host, self.gigabytes, *flags, method=method))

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
    for run in [-1, *bench.runs]:  # The first warms the machine up.
        ours.drop_checkpoints()
        for job in (plain, ours) if run % 2 else (ours, plain):
            time.sleep(SETTLE_SECONDS if job is ours else 0)
            stops[job].append(job.stop())
            restores[job].append(job.restore())
    compare("Signal to durable, to `criu dump` + sync", stops[ours][1:], stops[plain][1:], "s", 0.9)
    compare("Restore, to `criu restore`", restores[ours][1:], restores[plain][1:], "s", 1.4)
    bench.nonzero_bytes = plain.nonzero_bytes()


SCENARIOS = {scenario.__name__: scenario for scenario in (local,)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1.5, 0.5, 5])
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    arguments = parser.parse_args()
    with Site(REPRISE) as site:
        meter = AgentMeter(site.add_host("node").agent.process.pid)
        for gigabytes in arguments.gigabytes:
            print(f"\nAbout {gigabytes:g} GB, median and range of {arguments.runs} runs:\n")
            row("Figure", "Reprise", "Baseline", "Ratio", "Target")
            row(*["---"] * 5)
            bench, meter.peak_bytes = Bench(site, gigabytes, arguments.runs), 0
            for name in arguments.only:
                with bench.jobs:
                    SCENARIOS[name](bench, meter)
            with bench.jobs:
                peak, image = meter.peak_bytes / 1e6, bench.nonzero_bytes / 1e6
            compare("Peak memory, to 256 MB + 0.1%", [peak], [256 + image / 1000], "MB", 1)
            row("Non-zero pages", f"{image:.0f} MB", "", "", "")


if __name__ == "__main__":
    main()
