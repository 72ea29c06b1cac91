"""What NCCL's gate costs while it is open: `python -m benchmarks.nccl_gate [RUNS]`.

The NCCL behind it does nothing, so the difference is the gate's alone. With and without take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reprise_core.linux.native import NCCL_GATE

NOTHING = """
typedef struct { char bytes[128]; } Id;
int ncclCommInitRank(long *comm) { static long n; *comm = ++n; return 0; }
int ncclCommGetAsyncError(long comm, int *state) { return *state = 0; }
int ncclGetVersion(int *version) { return *version = 0; }
int ncclAllReduce() { return 0; }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }
int cuStreamIsCapturing(long stream, int *capturing) { return *capturing = 0; }
"""
CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
typedef struct { char bytes[128]; } Id;
int ncclCommInitRank(), ncclAllReduce(), ncclGroupStart(), ncclGroupEnd();
int main(int argc, char **argv) {
    enum { CALLS = 1000000 };
    long comm, grouped = atoi(argv[2]);
    for (int n = atoi(argv[1]); n--;)
        ncclCommInitRank(&comm, 8, (Id){{n}}, 0);
    clock_t began = clock();
    for (int n = 0; n < CALLS; n++) {
        grouped && ncclGroupStart();
        ncclAllReduce(0L, 0L, 0L, 0, 0, comm, 1L);
        grouped && ncclGroupEnd();
    }
    printf("%f", (clock() - began) * 1e9 / CLOCKS_PER_SEC / CALLS / (grouped ? 3 : 1));
}
"""
STARTS = 300


def main(runs):
    gated = os.environ | {"LD_PRELOAD": str(NCCL_GATE), "_REPRISE_NCCL": "1"}
    with tempfile.TemporaryDirectory() as folder:
        library, caller = Path(folder, "libnccl.so"), Path(folder, "caller")
        for source, flags in (
            (NOTHING, ["-shared", "-fPIC", "-o", library]),
            (CALLER, ["-xnone", library, "-o", caller]),
        ):
            subprocess.run(
                ["gcc", "-O2", "-w", "-xc", "-", *flags], input=source.encode(), check=True
            )

        def calls(*words):
            return lambda env: float(subprocess.check_output([caller, *words], env=env))

        works = {
            "a collective, ns": calls("1", "0"),
            "the same, among 100 communicators, ns": calls("100", "0"),
            "each call of a group, ns": calls("1", "1"),
            "starting /bin/true, µs": _start,
        }
        for name, work in works.items():
            pairs = [(work(os.environ), work(gated)) for _ in range(runs)]
            plain, ours = map(statistics.median, zip(*pairs, strict=True))
            print(f"{name}: {plain:.0f} without, {ours:.0f} with, ratio {ours / plain:.2f}")


def _start(env):
    began = time.perf_counter()
    for _ in range(STARTS):
        os.waitpid(os.posix_spawn("/bin/true", ["true"], env), 0)
    return (time.perf_counter() - began) * 1e6 / STARTS


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
