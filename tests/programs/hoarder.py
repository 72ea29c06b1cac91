"""A job whose memory neither compresses nor repeats: `hoarder.py MEGABYTES [CHANGE [GROWTH]]`.

Each second it rewrites CHANGE megabytes and gains GROWTH. It says "ready" once it has its memory.
When a file `go` appears it says whether that memory is intact, and ends.
"""

import os
import random
import sys
import time
import zlib

size, change, growth = (*map(int, sys.argv[1:]), 0, 0)[:3]
with open("starts", "a") as starts:
    starts.write("x")


def block():
    data = os.urandom(10**6)
    return data, zlib.crc32(data)


memory = [block() for _ in range(size)]
print("ready", flush=True)
while not os.path.exists("go"):
    for _ in range(change // 4):
        memory[random.randrange(len(memory))] = block()
    memory += [block() for _ in range(growth // 4)]
    time.sleep(0.25)
print("intact" if all(zlib.crc32(data) == crc for data, crc in memory) else "damaged")
