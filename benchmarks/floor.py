"""The disk's own time for a checkpoint's bytes, with no CRIU, hash or cipher."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.contenders import timed
from reprise_agent.image.buffers import BUFFER_SIZE, aligned_buffer
from reprise_agent.store.transfer import transfer

LANES = 4


def disk_seconds(folder, size):
    """To write and sync `size` bytes there, and to read them, past the page cache."""
    offsets = range(0, size // LANES, BUFFER_SIZE)
    buffers = [aligned_buffer(BUFFER_SIZE) for _ in range(LANES)]
    for buffer in buffers:
        buffer[:] = os.urandom(BUFFER_SIZE)

    def move(lane, write):
        fd = os.open(f"{scratch}/{lane}", os.O_RDWR | os.O_CREAT)
        for offset in offsets:
            transfer(fd, offset, buffers[lane], write=write)
        os.fsync(fd)
        os.close(fd)

    def in_lanes(write):
        return timed(lambda: list(pool.map(move, range(LANES), [write] * LANES)))

    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(LANES) as pool:
        return in_lanes(write=True), in_lanes(write=False)
