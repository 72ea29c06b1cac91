"""Usage: subject.py KIND BYTES. A bare CUDA process, which says of each line on stdin whether its
memory is whole, and on which GPU. KIND is `plain`, `hidden` (its cuInit fails) or `busy` (threads
map memory and call malloc all the time).
"""

import ctypes
import mmap
import os
import sys
import threading
import time

PATTERN = b"reprise!"
kind, size = sys.argv[1], int(sys.argv[2])
cuda, libc, pages = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None), []
libc.malloc.restype = ctypes.c_void_p


def keep_mapping():
    while len(pages) < 50_000:
        page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        page.write(PATTERN)
        pages.append(page)
        time.sleep(0.0001)


def keep_allocating():
    while True:
        libc.free(ctypes.c_void_p(libc.malloc(50_000)))


if kind == "hidden":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
print("starting", flush=True)
context, memory, read = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(8)
results = [cuda.cuInit(0)]
if kind != "hidden":
    results += [cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)]
    results += [cuda.cuCtxSetCurrent(context)]
    results += [cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(size))]
    results += [cuda.cuMemcpy(memory, PATTERN, ctypes.c_size_t(8))]
for work in (keep_mapping, keep_allocating) if kind == "busy" else ():
    threading.Thread(target=work, daemon=True).start()
print(*results, flush=True)
for _ in sys.stdin:
    cuda.cuMemcpy(read, memory, ctypes.c_size_t(8))
    cuda.cuDeviceGetPCIBusId(bus := ctypes.create_string_buffer(32), 32, 0)
    whole = read.raw == PATTERN and all(page[:8] == PATTERN for page in pages)
    print("whole" if whole else "damaged", bus.value.decode(), flush=True)
