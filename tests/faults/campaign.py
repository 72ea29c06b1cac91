"""`python -m tests.faults.campaign LEDGER`: every fault at every step, in a seeded order.

The ledger has a line for each run. Given the same ledger again, it runs only the cases that are
left. So a failure stays a failure.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import threading
import time
import traceback
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.faults import kit as kits
from tests.faults.rig import Rig
from tests.faults.runs import OPERATIONS, Case, carry_out, rehearse

_TRIES = 2
"""Of a case whose fault does not strike. Not every run takes every step."""
_MOST_MISSED = 0.03


class Ledger:
    def __init__(self, path):
        self._path, self._lock = path, threading.Lock()
        lines = path.read_text().splitlines() if path.exists() else []
        self.entries = [json.loads(line) for line in lines]

    def add(self, case, result, **facts):
        with self._lock, self._path.open("a") as file:
            self.entries.append({"result": result, "case": case, **facts})
            print(json.dumps(self.entries[-1]), file=file)

    def results(self):
        """The last of each case."""
        return {Case(*entry["case"]): entry["result"] for entry in self.entries}


def plan(kit, ledger):
    planned = {case.operation for case in ledger.results()}
    if wanted := [operation for operation in OPERATIONS if operation not in planned]:
        with Rig(kit) as rig:
            for operation in wanted:
                for case in rehearse(rig, operation):
                    ledger.add(case, "planned")


def lane(kit, ledger, queue):
    """A rig in which a run has failed is not used again."""
    while queue:
        with Rig(kit) as rig, contextlib.suppress(IndexError):
            while _run(rig, ledger, queue.popleft()):
                pass


def _run(rig, ledger, case):
    began = time.monotonic()
    try:
        struck = any(carry_out(rig, case) for _ in range(_TRIES))
    except Exception:
        logs = sorted(rig.site.logs.iterdir(), key=lambda log: log.stat().st_mtime)[-4:]
        said = {log.name: log.read_text(errors="replace")[-2000:] for log in logs}
        ledger.add(case, "failed", why=traceback.format_exc(), logs=said)
        print("failed:", *case, sep="  ", flush=True)
        return False
    ledger.add(case, "passed" if struck else "missed", seconds=round(time.monotonic() - began, 1))
    return True


def table(results):
    """Of the runs in which the fault struck and all was well."""
    passed = Counter((c.fault, c.operation) for c, result in results.items() if result == "passed")
    rows = [["Fault", *OPERATIONS, "All"], ["---", *["--:"] * (len(OPERATIONS) + 1)]]
    for fault in sorted({case.fault for case in results}):
        counts = [passed[fault, operation] for operation in OPERATIONS]
        rows.append([fault, *(count or "" for count in counts), sum(counts)])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def held(counts):
    """A fault that does not strike proves nothing."""
    enough = counts["missed"] <= _MOST_MISSED * counts["passed"]
    return bool(counts["passed"] and enough and not counts["failed"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ledger", type=Path)
    parser.add_argument("--lanes", type=int, default=6, help="runs at a time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for the operation, step and fault")
    options = parser.parse_args()
    options.ledger.parent.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(options.ledger)
    with kits.built() as kit, ThreadPoolExecutor(options.lanes) as lanes:
        plan(kit, ledger)
        cases = [case for case, result in ledger.results().items() if result == "planned"]
        cases = [case for case in cases if re.search(options.only, " ".join(case))]
        random.Random(options.seed).shuffle(cases)
        queue = deque(sorted(cases, key=lambda case: "GPU" in case.operation))
        try:
            list(lanes.map(lambda _: lane(kit, ledger, queue), range(options.lanes)))
        finally:
            queue.clear()
    counts = Counter(ledger.results().values())
    print(table(ledger.results()), dict(counts), sep="\n\n")
    return not held(counts)


if __name__ == "__main__":
    sys.exit(main())
