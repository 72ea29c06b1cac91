"""Measuring a store from this node, with the caller's own rights.

Contention is what is left of one checkpoint's speed, in total, when four write at once.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from reprise_agent.image.packer import BUCKET_PACK, Method
from reprise_agent.store.protocol import Store
from reprise_core.addresses import is_bucket
from reprise_proto.errors import RepriseError

_STREAMS = Method.lanes
_CHECKPOINTS = 4
_BUFFER = 4 << 20
_SECONDS = 2.0
_MOST_BYTES = 1 << 30


class Measurement(NamedTuple):
    bandwidth: float
    contention: float


def measure(store: Store, uid: int) -> Measurement:
    noise = mmap.mmap(-1, _BUFFER)  # Aligned like a checkpoint's, so that it skips the cache too.
    noise.write(os.urandom(_BUFFER))
    alone = _rate(store, uid, memoryview(noise), _STREAMS)
    crowded = _rate(store, uid, memoryview(noise), _STREAMS * _CHECKPOINTS)
    return Measurement(alone, max(0.01, round(min(1.0, crowded / alone), 2)))


def _rate(store: Store, uid: int, noise: memoryview, streams: int) -> float:
    keys: list[str] = []
    pack_size = BUCKET_PACK if is_bucket(store.location) else Method.pack_size
    began = time.monotonic()

    def stream() -> int:
        written = 0

        def goes_on() -> bool:
            in_time = time.monotonic() < began + _SECONDS
            return written == 0 or (in_time and written < _MOST_BYTES / streams)

        def pack() -> Iterator[memoryview]:
            nonlocal written
            for _ in range(pack_size // _BUFFER):
                if goes_on():
                    written += _BUFFER
                    yield noise

        while goes_on():
            keys.append(key := f"{uid}/.calibration-{os.urandom(8).hex()}")
            store.put(key, pack())
        return written

    try:
        with ThreadPoolExecutor(streams) as pool:
            total = sum(pool.map(lambda _: stream(), range(streams)))
        return total / (time.monotonic() - began)
    finally:
        for key in keys:
            with contextlib.suppress(RepriseError):  # The write's error is the one to tell.
                store.delete(key)
