"""Usage: holder.py [FEATURE...]. At each of four steps it prints all that its features hold."""

import ctypes
import fcntl
import hashlib
import multiprocessing
import os
import random
import sys
import tempfile

from steps import pause, started


def holding(file, text):
    file.write(text)
    file.flush()
    return lambda: os.pread(file.fileno(), 99, 0).decode()


def deleted():
    file = tempfile.TemporaryFile("w+", dir=".")  # noqa: SIM115
    read = holding(file, "deleted")
    return lambda: (read(), os.fstat(file.fileno()).st_dev == os.stat(".").st_dev)


def locks():
    files = [open(name, "w+") for name in ("flock", "lockf")]  # noqa: SIM115
    fcntl.flock(files[0], fcntl.LOCK_EX)
    fcntl.lockf(files[1], fcntl.LOCK_EX)
    reads = [holding(file, file.name) for file in files]
    return lambda: [read() for read in reads]


def tmp():
    handle, path = tempfile.mkstemp()
    with open(handle, "w") as file:
        file.write("closed")
    return lambda: os.path.getsize(path)


def pool():
    workers = multiprocessing.get_context("spawn").Pool(1)
    return lambda: workers.map(abs, [-1, -2])


def ballast():
    generator, blocks = random.Random(0), []

    def grown():
        blocks.append(generator.randbytes(12 << 20))
        return hashlib.sha256(b"".join(block[::4096] for block in blocks)).hexdigest()[:8]

    return grown


def log():
    file = open("log", "a", buffering=1)  # noqa: SIM115
    return lambda: file.write("line\n")


def library():
    loaded = ctypes.CDLL(os.path.expanduser("~/env/lib/new.so"))
    return lambda: loaded.crc32(0, b"text", 4)


def main():
    started()
    features = [globals()[name]() for name in sys.argv[1:]]
    for step in range(4):
        print(step, *(feature() for feature in features))
        pause(step)


if __name__ == "__main__":
    main()
