"""The speed of each stage of the data path alone, and of all together, on a job's real pages."""

import fcntl
import os
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

from benchmarks.contenders import timed
from benchmarks.meters import gil_seconds, row
from reprise_agent.history import Catalog
from reprise_agent.image.buffers import BUFFER_SIZE, aligned_buffer
from reprise_agent.image.chunks import Cipher
from reprise_agent.image.coding import Encoder, name_of
from reprise_agent.image.compression import Compressor
from reprise_agent.image.cutting import Cutter
from reprise_agent.image.keys import JobKeys, RootKey
from reprise_agent.image.packer import Method
from reprise_agent.image.scatter import scatter
from reprise_agent.linux.credentials import User
from reprise_agent.store.background import Background
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import address_of
from reprise_core.linux import syscalls
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.record_pb2 import JobDescription

THREADS = (1, 2, 4)
LARGEST = 1 << 30
KEYS = JobKeys.derive(bytes(32))


def chunks(data):
    cutter = Cutter(KEYS.hash)
    for start in range(0, len(data), BUFFER_SIZE):
        block = data[start : start + BUFFER_SIZE]
        yield from (block[cut.start :][: cut.length] for cut in cutter.cut(block, ends=True))


def cut(data):
    list(chunks(data))


def name(data):
    for chunk in chunks(data):
        name_of(chunk, KEYS)


def compress(data):
    compressor = Compressor()
    for chunk in chunks(data):
        compressor.compress(chunk)


def encrypt(data):
    encoder, buffer = Encoder(KEYS, Cipher.AES_GCM, lambda: 0), aligned_buffer(BUFFER_SIZE)
    for chunk in chunks(data):
        encoder.encode([(bytes(16), chunk)], buffer)


def feed(pages, size, pipe):
    """As CRIU does, by reference: only the reader copies."""
    with open(pages, "rb") as file, open(pipe, "wb"):
        while size:
            size -= os.splice(file.fileno(), pipe, size)


def read(pages, size, count):
    """CRIU fills one pipe at a time, so this stage has one thread whatever the `count`."""
    reading, writing = os.pipe()
    fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, 1 << 20)
    buffer, feeder = aligned_buffer(BUFFER_SIZE), Background(partial(feed, pages, size, writing))
    with open(reading, "rb") as pipe:
        while pipe.readinto(buffer):
            pass
    feeder.result()


def write(store, data):
    blocks = (data[start : start + BUFFER_SIZE] for start in range(0, len(data), BUFFER_SIZE))
    store.put(f"0/{os.urandom(8).hex()}", blocks)


def in_threads(stage, data, count):
    share = len(data) // count // BUFFER_SIZE * BUFFER_SIZE
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(stage, (data[n * share :][:share] for n in range(count))))


def whole_path(store, pages, size, count):
    """From a pipe to a durable commit, with `count` encoders."""
    history = Catalog(store, RootKey([bytes(32)], pages), 0).open_or_create(os.urandom(8).hex())
    claim = history.claim(None, JobDescription(), "node", 30, False)
    with claim.new_checkpoint(Method(encrypt=True, encoders=count)) as writer:
        reading, writing = os.pipe()
        writer.add_stream("pages", reading)
        feed(pages, size, writing)
        writer.commit(Part(), "benchmark")
    return history


def fill(history, target, count):
    """From the store into memory, as at a restore."""

    def put(address, data):
        syscalls.write_memory(os.getpid(), address, address_of(data), len(data))

    with history.open_checkpoint(1) as reader:
        chunks = list(reader.chunks("pages"))
        places = accumulate((chunk.length for chunk in chunks), initial=address_of(target))
        pieces = (each for each in zip(chunks, places, strict=False) if not each[0].is_zeros)
        scatter(reader, pieces, put, os.sched_getaffinity(0), count, lambda _: None)


def gil_per_gigabyte(pages, runs):
    size, found, stored = pages.stat().st_size, {"stop": [], "restore": []}, []
    store = open_store(str(pages.with_name("store")), User.current())
    for _ in runs:
        found["stop"].append(gil_seconds(lambda: stored.append(whole_path(store, pages, size, 0))))
        found["restore"].append(gil_seconds(lambda: fill(stored[-1], aligned_buffer(size), 4)))
        shutil.rmtree(store.location)
    return {what: [each * 1e9 / size for each in seconds] for what, seconds in found.items()}


def report(pages, runs):
    data = aligned_buffer(min(LARGEST, pages.stat().st_size // (16 << 20) * (16 << 20)))
    with pages.open("rb") as file:
        file.readinto(data)
    folder = pages.with_name("store")
    store = open_store(str(folder), User.current())
    stages = {
        "Read from a pipe": partial(read, pages, len(data)),
        "Cut": partial(in_threads, cut, data),
        "Cut and hash": partial(in_threads, name, data),
        "Cut and compress": partial(in_threads, compress, data),
        "Cut and encrypt": partial(in_threads, encrypt, data),
        "Write to the disk": partial(in_threads, partial(write, store), data),
        "Pipe to commit": partial(whole_path, store, pages, len(data)),
    }
    for title, stage in stages.items():
        seconds = {count: [] for count in THREADS}
        cpu = {count: [] for count in THREADS}
        for _ in runs:
            for count in THREADS:
                before = time.process_time()
                seconds[count].append(timed(partial(stage, count)))
                cpu[count].append((time.process_time() - before) / seconds[count][-1])
                shutil.rmtree(folder, ignore_errors=True)
                subprocess.run(["sync", "--file-system", pages], check=True)
        rates = (f"{len(data) / statistics.median(seconds[n]) / 1e9:.2f}" for n in THREADS)
        cores = (f"{statistics.median(cpu[n]):.1f}" for n in THREADS)
        figures = f"{', '.join(rates)} GB/s on {', '.join(cores)} cores"
        row(f"{title}, in 1, 2 and 4 threads", figures, "", "", "")
