"""A worker: notes its start, and then answers each line of its input when it is allowed to."""

import os
import sys
import time

with open("starts", "a") as starts:
    starts.write("x")
print("ready", file=sys.stderr, flush=True)
for line in sys.stdin:
    number, gate = line.split()
    while gate != "-" and not os.path.exists(gate):
        time.sleep(0.05)
    print(int(number) ** 2, flush=True)
