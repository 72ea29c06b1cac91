"""Where leases stop scaling: the product's share function and periods, with simulated writers.

Each writer is a node of 2 GB/s with 20 to 60 GB, and the store's budget is 100 GB/s. Deadlines are
those that earliest-first at 85% would meet, plus 30 s, which one node needs for 60 GB. A writer
keeps its rate until its next look, and the others see its lease as of its last renewal. The store
answers at once. Only the name's length and the cost of a look are measured.
"""

import argparse
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass

from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.leaseholder import Periods
from reprise_agent.pacing.shares import shares
from reprise_proto.v1.pacing_pb2 import Lease

BUDGET, NODE = 100e9, 2e9
_USERS = 50


@dataclass
class Writer:
    left: float
    deadline: float
    lease: Lease
    next_look: float
    rate: float = 0.0


def writers_of(count, dice):
    sizes = [dice.uniform(20e9, 60e9) for _ in range(count)]
    writers = []
    for number, (size, total) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True)):
        deadline = 30 + total / (0.85 * BUDGET)
        lease = Lease(id=number, owner=number % _USERS, need=Lease.NEED_DEADLINE)
        lease.cap = lease.appetite = NODE
        lease.claim = size / deadline
        writers.append(Writer(size, deadline, lease, dice.uniform(0, Periods.among(count).quick)))
        renew(writers[-1], 0, Periods.among(count))
    return writers


def renew(writer, now, periods):
    lease = writer.lease
    lease.stamp, lease.lifetime, lease.rate = now, periods.lifetime, writer.rate
    lease.bytes_left, lease.deadline = int(writer.left), writer.deadline


def simulate(count):
    writers, now, peak = writers_of(count, random.Random(count)), 0.0, 0.0
    total, tally = sum(writer.left for writer in writers), Counter()
    while writers:
        periods = Periods.among(len(writers))
        step = max(periods.quick, 0.5)  # Hand-overs wait for the next step, which errs low.
        split, moved = shares([writer.lease for writer in writers], BUDGET, now), 0.0
        for writer in writers:
            while writer.next_look <= now:
                share = split[writer.lease.id]
                writer.rate = share.rate
                writer.next_look += periods.pause(share.wait)
                tally.update(listings=1, names=len(writers))
                changed = abs(writer.rate - writer.lease.rate) > NODE / 4
                if changed or periods.renewal_due(now - writer.lease.stamp):
                    renew(writer, now, periods)
                    tally["renewals"] += 1
            done = min(writer.left, writer.rate * step)
            writer.left -= done
            moved += done
            tally["missed"] += writer.left == 0 and now + step > writer.deadline
        writers = [writer for writer in writers if writer.left]
        now, peak = now + step, max(peak, moved / step)
    return tally, now, total / now / BUDGET, peak / BUDGET


class Names:
    def __init__(self):
        self.names = []

    def put(self, key, buffers):
        self.names.append(key)

    def list(self, folder):
        return self.names


def cost_of_a_look(count):
    """Seconds to open every lease and derive the split, and the bytes of a name."""
    store, key = Names(), bytes(32)
    for writer in writers_of(count, random.Random(0)):
        LeaseTable(store, key, writer.lease.owner).publish(writer.lease)
    began = time.process_time()
    shares(LeaseTable(store, key, 0).look().others, BUDGET, 0)
    return time.process_time() - began, len(store.names[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("writers", nargs="*", type=int, default=[1000, 10000])
    print("writers  lists/s  renewals/s  names MB/s  ms a look  used  peak  missed")
    for count in parser.parse_args().writers:
        tally, seconds, used, peak = simulate(count)
        look, name = cost_of_a_look(count)
        print(
            f"{count:>7} {tally['listings'] / seconds:>8.0f} {tally['renewals'] / seconds:>11.0f} "
            f"{tally['names'] * name / seconds / 1e6:>11.1f} {look * 1000:>10.0f} "
            f"{used:>5.0%} {peak:>5.0%} {tally['missed']:>7}",
            flush=True,
        )


if __name__ == "__main__":
    main()
