"""`reprise screen` against a plain pandas script: time, memory, growth, and the same answers."""

import argparse
import functools
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.meters import compare, row, spread


class Result(NamedTuple):
    seconds: float
    gigabytes: float
    figures: dict


def measure(*argv):
    began = time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = process.stdout.read()
    _, status, used = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    assert status == 0, f"{argv} failed"
    return Result(seconds, used.ru_maxrss * 1024 / 1e9, json.loads(output))


def generate(path, rows):
    from benchmarks.screening import history

    history.write(path, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reprise")
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--baseline-repeats", type=int, default=1)
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.txt")
        for rows in (options.rows // 4, options.rows // 2, options.rows):
            # In a process of its own, since a child's peak memory begins at its parent's.
            writer = multiprocessing.Process(target=generate, args=(path, rows))
            writer.start()
            writer.join()
            argv = (options.reprise, "screen", path, "--json", "--html", Path(folder, "page.html"))
            results[rows] = [measure(*argv) for _ in range(options.repeats)]
        script = Path(__file__).with_name("with_pandas.py")
        baseline = [measure(sys.executable, script, path) for _ in range(options.baseline_repeats)]
        print(
            f"{options.rows:,} rows, {path.stat().st_size / 1e9:.2f} GB, {os.cpu_count()} cores\n"
        )

    ours = results[options.rows]
    for key, theirs in baseline[0].figures.items():
        own = functools.reduce(dict.get, key.split("."), ours[0].figures)
        assert math.isclose(own, theirs, rel_tol=1e-9), f"{key}: {own}, but pandas says {theirs}"
    row("", "Reprise", "pandas", "Ratio", "Target")
    compare("Time", [r.seconds for r in ours], [r.seconds for r in baseline], "s", 1 / 3)
    compare("Peak memory", [r.gigabytes for r in ours], [r.gigabytes for r in baseline], "GB")
    print("\nWithin 2 GB:", "met" if max(r.gigabytes for r in ours) <= 2 else "MISSED", end="\n\n")
    row("Rows", "Time", "Per million rows", "Peak memory")
    for rows, each in results.items():
        seconds = [r.seconds for r in each]
        pace = f"{statistics.median(seconds) / rows * 1e6:.2f} s"
        row(f"{rows:,}", spread(seconds, "s"), pace, spread([r.gigabytes for r in each], "GB"))


if __name__ == "__main__":
    main()
