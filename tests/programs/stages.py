"""A job that goes on only when the test lets it: `stages.py STAGES [MEGABYTES]`.

Each line depends on all of its memory and on every line before. It notes each start in `starts`.
"""

import hashlib
import os
import random
import sys
import time

with open("starts", "a") as starts:
    starts.write("x")
memory = bytearray(random.Random(1).randbytes(1 << 20)) * int([*sys.argv, 2][2])
for stage in range(int(sys.argv[1])):
    memory[:32] = hashlib.sha256(memory).digest()
    print("stage", stage, memory[:8].hex(), flush=True)
    while not (os.path.exists(f"go-{stage}") or os.path.exists("go")):
        time.sleep(0.01)
print("done", hashlib.sha256(memory).hexdigest())
