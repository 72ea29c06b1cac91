"""Usage: plain.py PID CALL... The driver's checkpoint calls with nothing of Reprise, timed."""

import ctypes
import json
import sys
import time

cuda, seconds = ctypes.CDLL("libcuda.so.1"), {}
if result := cuda.cuInit(0):
    sys.exit(f"cuInit returned {result}")
for call in sys.argv[2:]:
    name = f"cuCheckpointProcess{call.title()}"
    if not hasattr(cuda, name):
        sys.exit(f"this driver has no {name}")
    started = time.monotonic()
    if result := getattr(cuda, name)(int(sys.argv[1]), None):
        sys.exit(f"{name} returned {result}")
    seconds[f"gpu-{call}"] = time.monotonic() - started
print(json.dumps(seconds))
