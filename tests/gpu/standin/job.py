"""A job whose whole state is in GPU memory, and which works only as fast as a test lets it.

It prints a digest for each step, and takes step N once the file FOLDER/allowed holds N or more.
Each rank notes in FOLDER/NAME.log when it starts, and its GPUs at every step.
"""

import argparse
import ctypes
import hashlib
import mmap
import os
import socket
import sys
import threading
import time
import uuid
from pathlib import Path

STATE_BYTES = 4096
PR_SET_NAME = 15


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--ranks", type=int, default=1, help="CUDA processes")
    parser.add_argument("--gpus", type=int, default=1, help="used by each rank")
    parser.add_argument("--megabytes", type=int, default=2, help="on each GPU")
    parser.add_argument("--full", action="store_true", help="every byte of those counts")
    parser.add_argument("--workers", type=int, default=0, help="forked after cuInit")
    parser.add_argument("--monitor", action="store_true", help="add a process that polls NVML")
    parser.add_argument("--late", action="store_true", help="the last rank starts CUDA at step 2")
    parser.add_argument("--managed", type=int, default=0, help="megabytes of managed memory")
    parser.add_argument("--nccl", choices=["memory", "socket"], help="a communicator's trace")
    parser.add_argument("--hidden", action="store_true", help="the monitor's cuInit fails")
    parser.add_argument(
        "--thread", choices=["maps", "heap", "clock", "sleep", "peeking"], help="in each rank"
    )
    parser.add_argument("--ballast", type=int, default=0, help="megabytes of host memory")
    options = parser.parse_args()
    options.ballast = os.urandom(options.ballast << 20)

    parts = [start(f"rank{n}", rank, options, n) for n in range(options.ranks)]
    parts += [start("monitor", monitor, options)] if options.monitor else []
    for step in range(1, options.steps + 1):
        print(
            f"step {step}:",
            *(part.readline().strip() or sys.exit("lost") for part in parts),
            flush=True,
        )


def start(name, work, *arguments):
    """Forks a process that yields a word for each step, and returns where to read them."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        return os.fdopen(reader)
    ctypes.CDLL(None).prctl(PR_SET_NAME, name.encode())
    for word in work(*arguments):
        os.write(writer, f"{word}\n".encode())
    os._exit(0)


def steps(options):
    for step in range(1, options.steps + 1):
        while int((options.folder / "allowed").read_text()) < step:
            time.sleep(0.02)
        yield step


def note(options, name, *words):
    with (options.folder / f"{name}.log").open("a") as log:
        print(*words, file=log)


def rank(options, number):
    note(options, f"rank{number}", "start")
    gpus, workers = None, []
    for step in steps(options):
        if options.late and number == options.ranks - 1 and step == 1:
            yield "idle"
            continue
        if gpus is None:
            gpus = Gpus(options, seed=number)
            if options.thread:
                work = globals()[f"keep_{options.thread}"]
                threading.Thread(target=work, args=[options, gpus.cuda], daemon=True).start()
            workers = [start(f"worker{n}", worker, options, n) for n in range(options.workers)]
        digest = gpus.advance("".join(each.readline() or os._exit(1) for each in workers))
        note(options, f"rank{number}", *gpus.uuids())
        yield digest


def keep_maps(options, cuda):
    """Maps page after page, and ends the process if one has changed."""
    pages = []
    while all(page[:4] == b"mine" for page in pages):
        pages.append(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
        pages[-1].write(b"mine")
        time.sleep(0.005)
    os._exit(1)


def keep_heap(options, cuda):
    while True:
        cuda.standin_hold_heap(300)
        time.sleep(0.0001)


def keep_clock(options, cuda):
    while True:
        before = time.monotonic()
        time.sleep(0.01)
        if not 0 <= (step := time.monotonic() - before) < 1:
            note(options, "clock", step)


def keep_peeking(options, cuda):
    while not cuda.standin_copy_is_blank() & 1:
        time.sleep(0.005)
    cuda.has_seen_blank = True


def keep_sleep(options, cuda):
    note(options, "sleep", "woken with", ctypes.CDLL(None).sleep(3600))


def worker(options, number):
    for step in steps(options):
        yield step * (number + 7)


def monitor(options):
    nvml, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    if options.hidden:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    nvml.nvmlInitWithFlags(0)
    nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(handle))
    for _ in steps(options):
        memory = (ctypes.c_ulonglong * 3)()
        note(options, "monitor", nvml.nvmlDeviceGetMemoryInfo(handle, memory))
        yield "watching"


class Gpus:
    def __init__(self, options, seed):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)
        self.buffers = [self.allocate(n, options.megabytes << 20) for n in range(options.gpus)]
        self.size = options.megabytes << 20 if options.full else STATE_BYTES
        for ordinal, buffer in enumerate(self.buffers):
            self.copy(buffer, hashlib.shake_128(bytes([seed, ordinal])).digest(self.size))
        if options.managed:
            size = ctypes.c_size_t(options.managed << 20)
            self.call("cuMemAllocManaged", ctypes.byref(ctypes.c_void_p()), size, 1)
        if options.nccl == "socket":
            self.proxy = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self.proxy.bind(f"\0/tmp/nccl-socket-{seed}-{os.getpid():x}")
        if options.nccl == "memory":
            with open(path := f"/dev/shm/nccl-{os.getpid()}", "w+b") as segment:
                segment.truncate(STATE_BYTES)
                self.segment = mmap.mmap(segment.fileno(), 0)
            os.unlink(path)

    def allocate(self, ordinal, size):
        context, buffer = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(size))
        return buffer

    def advance(self, batch):
        mix = hashlib.shake_128(batch.encode() + b"!" * hasattr(self.cuda, "has_seen_blank"))
        for buffer in self.buffers:
            self.copy(state := ctypes.create_string_buffer(self.size), buffer)
            mix.update(state.raw)
            self.copy(buffer, mix.digest(STATE_BYTES), STATE_BYTES)
        return mix.hexdigest(6)

    def uuids(self):
        for ordinal in range(len(self.buffers)):
            self.call("cuDeviceGetUuid_v2", raw := ctypes.create_string_buffer(16), ordinal)
            yield f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def copy(self, to, source, size=None):
        self.call("cuMemcpy", to, source, ctypes.c_size_t(size or self.size))

    def call(self, function, *arguments):
        if result := getattr(self.cuda, function)(*arguments):
            sys.exit(f"{function} returned {result}")


if __name__ == "__main__":
    main()
