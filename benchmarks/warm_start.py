"""Time to the first answer of examples/warm-start: from a checkpoint, and from nothing.

warm_start.py REPRISE PYTHON MODEL [RUNS]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKER = Path(__file__).parents[1] / "examples/warm-start/worker.py"


def first_answer(argv: list[str]) -> tuple[float, bytes]:
    began = time.monotonic()
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        assert process.stdin
        assert process.stdout
        with process.stdin:
            process.stdin.write(b"A checkpoint is\n")
        answer = process.stdout.readline()
        return time.monotonic() - began, answer


def main(reprise: str, python: str, model: str, runs: str = "5") -> None:
    worker = [python, str(WORKER), model]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as store:
        run = [reprise, "run", "--store", store]
        pipe = subprocess.PIPE
        with subprocess.Popen([*run, "--name=warm", *worker], stdin=pipe, stderr=pipe) as warm:
            assert warm.stderr
            next(line for line in warm.stderr if line == b"ready\n")
            subprocess.run([reprise, "checkpoint", "warm", "--stop", "--store", store], check=True)
            warm.wait()
        starts = {"cold": worker, "warm": [*run, "--from=warm"]}
        rounds = [{k: first_answer(argv) for k, argv in starts.items()} for _ in range(int(runs))]
    (answer,) = {answer for each in rounds for _, answer in each.values()}
    assert answer
    medians = {}
    for kind in starts:
        seconds = [each[kind][0] for each in rounds]
        medians[kind] = statistics.median(seconds)
        print(f"{kind}: {medians[kind]:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    print(f"warm / cold: {medians['warm'] / medians['cold']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
