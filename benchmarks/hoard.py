"""A job of a chosen size. Usage: hoard.py memory|processes|threads|files COUNT.

Memory is in gigabytes of pages that all differ. It answers orders as trainer.py does.
"""

import mmap
import os
import resource
import sys
import threading
import time
from pathlib import Path

BLOCK = 1 << 24


def memory(gigabytes):
    area, noise = mmap.mmap(-1, int(gigabytes * 1e9), mmap.MAP_PRIVATE), os.urandom(BLOCK)
    words = memoryview(area).cast("Q")
    for start in range(0, len(area) - BLOCK, BLOCK):
        area[start : start + BLOCK] = noise
        marks = words[start // 8 : (start + BLOCK) // 8 : mmap.PAGESIZE // 8]
        marks[:] = memoryview(os.urandom(8 * len(marks))).cast("Q")
    return area


def processes(count):
    for _ in range(int(count)):
        os.posix_spawnp("sleep", ["sleep", "1d"], os.environ)


def threads(count):
    for _ in range(int(count)):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def files(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    for number in range(int(count)):
        os.write(os.open(f"file-{number}", os.O_WRONLY | os.O_CREAT), os.urandom(1000))


held, order = globals()[sys.argv[1]](float(sys.argv[2])), Path("order")
while True:
    time.sleep(0.01)
    if order.exists():
        order.unlink()
