"""The drills' own job: every line that it prints depends on all of its memory.

With the argument "travel" it waits halfway until it finds that it has been restored. Its two lines
then bear a number that it drew at its start, which a job that began again could not know. With
"gpu" as well, that number waits in a GPU's memory.
"""

import ctypes
import hashlib
import os
import random
import sys
import time
from collections.abc import Callable, Iterator

BEGAN, ARRIVED = "began", "arrived"

_LONGEST_WAIT = 900
"""So that a drill that was killed leaves no job for long."""
_TRAVEL, _GPU = "travel", "gpu"
_STEPS = 16
_CLUSTER_JOB_BYTES = 8 << 20


def digests(size: int) -> Iterator[str]:
    generator = random.Random(0)
    memory = bytearray(generator.randbytes(size))
    for _ in range(_STEPS):
        digest = hashlib.sha256(memory).digest()
        place = generator.randrange(size - len(digest))
        memory[place : place + len(digest)] = digest
        yield digest.hex()


def cluster_job_result() -> str:
    return list(digests(_CLUSTER_JOB_BYTES))[-1]


def cluster_job_arguments(with_gpu: bool) -> list[str]:
    return [_TRAVEL, _GPU] if with_gpu else [_TRAVEL]


def megabytes(with_gpu: bool) -> int:
    """To ask a scheduler for. A checkpoint moves a CUDA context into the job's own memory."""
    return 4096 if with_gpu else 512


def _travel() -> None:
    token, steps = os.urandom(8), digests(_CLUSTER_JOB_BYTES)
    recall = _kept_on_gpu(token) if _GPU in sys.argv else lambda: token
    next(steps)
    began, (namespace, epoch) = time.monotonic(), _whereabouts()
    os.write(1, f"{BEGAN} {token.hex()}\n".encode())
    while (now := _whereabouts())[0] == namespace and abs(now[1] - epoch) < 1:
        if time.monotonic() - began > _LONGEST_WAIT:
            sys.exit("It was never evicted.")
        time.sleep(0.1)
    os.write(1, f"{ARRIVED} {recall().hex()} {list(steps)[-1]}\n".encode())


def _kept_on_gpu(data: bytes) -> Callable[[], bytes]:
    """Returns how to read it back."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"It cannot load NVIDIA's driver: {error}.")

    def call(function: str, *arguments: object) -> None:
        if result := getattr(driver, function)(*arguments):
            sys.exit(f"{function} failed with CUDA error {result}.")

    def recall() -> bytes:
        call("cuMemcpy", found := ctypes.create_string_buffer(len(data)), place, size)
        return found.raw

    context, place, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(len(data))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(place), size)
    call("cuMemcpy", place, data, size)
    return recall


def _whereabouts() -> tuple[str, float]:
    """A restore gives it a new PID namespace, whose number may repeat, and only one clock jumps."""
    while True:
        before, wall, after = time.monotonic(), time.time(), time.monotonic()
        if after - before < 0.1:
            return os.readlink("/proc/self/ns/pid"), wall - after


def _count() -> None:
    for step, digest in enumerate(digests(64 << 20)):
        print(step, digest, flush=True)
        time.sleep(0.1)


if __name__ == "__main__":
    (_travel if _TRAVEL in sys.argv else _count)()
