"""Whether the planner is ever late, how early it starts, and what an agent costs in between.

Real jobs of varied size, rate of change, growth and bandwidth run into `--time-limit`, several at
once on one node. The lead is from the start of the last checkpoint to the deadline. The deadline
is counted from before `reprise run` starts, and is met once that has exited.
"""

import argparse
import datetime
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from testbed import Site
from tests.desk import PYTHON, REPRISE, Desk


def one_job(host, number):
    dice, desk = random.Random(number), Desk.new(host, "alice")
    size = dice.choice([5, 20, 50, 100, 200, 400])
    change, growth = dice.choice([0, 0, 4, 20]), dice.choice([0, 0, 0, 8])
    cap = dice.choice([None, None, max(10, size // 4)])
    limit = dice.uniform(9, 12) if cap is None else dice.uniform(20, 24)
    flags = ["--time-limit", f"{limit}s", *(["--max-bandwidth", f"{cap}MB/s"] if cap else [])]
    deadline = time.time() + limit
    job = desk.start([PYTHON, "hoarder.py", *map(str, (size, change, growth))], "--json", *flags)
    job.expect(85)
    spare = deadline - time.time()
    said = (json.loads(line) for line in job.said.splitlines())
    last = next(line["checkpoint"] for line in said if line["reprise"] == "stopped")
    # The time of the commit is rounded down, which can only lengthen the lead.
    began = datetime.datetime.fromisoformat(last["created"]).timestamp() - last["seconds"]
    lead = deadline - began
    print(
        f"{size} MB: lead {lead:.1f} s, took {last['seconds']} s, {spare:.1f} s spare", flush=True
    )
    return spare, lead, last["seconds"], last["predicted_seconds"]


def plan(host, count, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        rows = list(pool.map(lambda number: one_job(host, number), range(count)))
    spares, leads, actuals, predictions = zip(*rows, strict=True)
    print(f"late                   {sum(spare < 0 for spare in spares)} of {count}")
    print(f"closest call           {min(spares):.1f} s")
    print(f"median lead            {statistics.median(leads):.1f} s")
    print(f"median time, real      {statistics.median(actuals):.1f} s")
    print(f"median time, predicted {statistics.median(predictions):.1f} s")
    within = sum(lead < 2 * actual + 10 for lead, actual in zip(leads, actuals, strict=True))
    print(f"lead < 2 x real + 10 s {within} of {count}")


def idle(host, seconds):
    desk = Desk.new(host, "alice")
    desk.start([PYTHON, "hoarder.py", "50"], "--time-limit", "1h", "--every", "auto")
    time.sleep(25)  # Past the worker's loading and the early surveys.
    agent = psutil.Process(host.agent.process.pid)

    def spent():
        return sum(sum(p.cpu_times()[:4]) for p in (agent, *agent.children(recursive=True)))

    before = spent()
    time.sleep(seconds)
    print(f"agent and spare worker {(spent() - before) / seconds:.2%} of a core")
    desk.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--at-once", type=int, default=5)
    parser.add_argument("--idle-seconds", type=float, default=120)
    arguments = parser.parse_args()
    with Site(REPRISE) as site:
        host = site.add_host("a")
        if arguments.jobs:
            plan(host, arguments.jobs, arguments.at_once)
        if arguments.idle_seconds:
            idle(host, arguments.idle_seconds)


if __name__ == "__main__":
    main()
