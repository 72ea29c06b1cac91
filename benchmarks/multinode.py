"""What a job on several nodes pays: the barrier at a stop, and its own network. Needs root."""

import argparse
import json
import statistics
import time
from pathlib import Path

from benchmarks.contenders import timed
from benchmarks.meters import compare, row, spread
from testbed import Site
from tests.desk import PYTHON, REPRISE, Desk
from tests.multinode.group import Group

JOB = [
    PYTHON,
    "-c",
    "import os, time; held = os.urandom(20 << 20); print('up', flush=True); time.sleep(1e6)",
]
SETTLE_SECONDS = 0.5
"""For each agent to have its next worker loaded, as it has in any real run."""


def stop(parts, signalled):
    for part in parts:
        part.wait_for("up")
    time.sleep(SETTLE_SECONDS * (len(parts) + 2))

    def evict():
        for part in signalled:
            part.process.terminate()
        for part in parts:
            part.process.wait()

    seconds = timed(evict)
    for part in parts:
        part.expect(85)
    return seconds


def apart(hosts):
    """As many jobs of one node each, all signalled at once."""
    parts = [Desk.new(host, "alice").start(JOB) for host in hosts]
    return stop(parts, parts)


def together(hosts):
    """One job, of which only the last part is signalled."""
    group = Group(Desk.new(hosts[0], "alice"), len(hosts))
    parts = [group.start_part(host, index, command=JOB) for index, host in enumerate(hosts)]
    return stop(parts, parts[-1:])


def barrier(hosts, runs):
    seconds = {apart: [], together: []}
    for run in range(runs):
        for way in (apart, together) if run % 2 else (together, apart):
            seconds[way].append(way(hosts))
    cost = statistics.median(seconds[together]) - statistics.median(seconds[apart])
    verdict = f"under 2 s: {'met' if cost < 2 else 'MISSED'}"
    ours, plain = (spread(seconds[way], "s") for way in (together, apart))
    row(f"Stop of {len(hosts)} parts", ours, plain, f"{cost:+.2f} s", verdict)


def network(hosts, runs):
    near, far, outside = hosts[:3]
    desk = Desk.new(near, "alice")
    desk.write("talker.py", Path(__file__).with_name("talker.py").read_text())

    def talker(*words):
        return [PYTHON, "talker.py", *map(str, words)]

    def inside(target):
        group = Group(Desk.new(near, "alice"))
        group.desk.write("talker.py", desk.read("talker.py"))
        group.start_part(far, 1, command=talker("serve", far.name))
        asking = group.start_part(near, 0, command=talker("ask", target.name, runs)).expect(0)
        group.desk.clear()
        return json.loads(asking.out.read_text())

    server = outside.popen(talker("serve", outside.name), user="alice", cwd=desk.folder)
    for title, target in (("between parts", far), ("to the outside", outside)):
        ours, plain = inside(target), json.loads(desk.run(talker("ask", outside.name, runs)).stdout)
        for place, (what, unit) in enumerate((("Round trip", "µs"), ("Throughput", "Gbit/s"))):
            compare(f"{what} {title}", *([r[place] for r in way] for way in (ours, plain)), unit)
    server.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, nargs="*", default=[2, 4, 8, 16])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with Site(REPRISE) as site:
        count = max([3, *arguments.parts])
        hosts = [site.add_host(f"n{number}", own_network=True) for number in range(count)]
        row("Figure", "Several nodes", "Baseline", "Ratio or cost", "Target")
        row(*["---"] * 5)
        network(hosts, 2 * arguments.runs + 1)
        for parts in arguments.parts:
            barrier(hosts[:parts], arguments.runs)


if __name__ == "__main__":
    main()
