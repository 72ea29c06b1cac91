"""For each number on stdin it runs a kernel for that many cycles.

It prints an empty line once the kernel is launched, and the seconds that it took once it has ended.
"""

import sys
import time

import torch

if not torch.cuda.is_available():
    sys.exit()
for line in sys.stdin:
    started = time.monotonic()
    torch.cuda._sleep(int(line))
    print(flush=True)
    torch.cuda.synchronize()
    print(time.monotonic() - started, flush=True)
