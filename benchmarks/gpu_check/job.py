"""Deterministic training, which takes step N once the file `allowed` holds N or more.

Each step prints a digest of the model and of a ballast of random numbers in GPU memory. The ballast
comes straight from the driver, so the job holds a GPU even where PyTorch has no CUDA.
"""

import argparse
import ctypes
import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCHES_PER_STEP, BATCH, WIDTH = 4, 16, 64
LARGEST_BLOCK = 256 << 20

MONITOR = """
import ctypes, sys
nvml, gpu = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
if nvml.nvmlInitWithFlags(0) or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu)):
    sys.exit("NVML does not start")
for _ in sys.stdin:
    print(nvml.nvmlDeviceGetMemoryInfo(gpu, (ctypes.c_ulonglong * 3)()), flush=True)
"""


class Ballast:
    def __init__(self, size):
        self._cuda = ctypes.CDLL("libcuda.so.1")
        context, address = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        count = -(-size // LARGEST_BLOCK)
        self._block = torch.empty(size // count // 4, device=DEVICE)
        length = self._block.nbytes
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(count * length))
        self._places = range(address.value, address.value + count * length, length)
        for place in self._places:
            self._copy(place, self._block.normal_().data_ptr())

    def sums(self):
        for place in self._places:
            self._copy(self._block.data_ptr(), place)
            yield self._block.view(torch.int32).sum(dtype=torch.int32).item()

    def _copy(self, to, source):
        size = ctypes.c_size_t(self._block.nbytes)
        self._call("cuMemcpy", ctypes.c_void_p(to), ctypes.c_void_p(source), size)

    def _call(self, function, *arguments):
        if result := getattr(self._cuda, function)(*arguments):
            sys.exit(f"{function} returned {result}")


class Monitor:
    """A process that only uses NVML, as wandb's does."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-c", MONITOR], bufsize=0, **pipes)

    def poll(self):
        self._process.stdin.write(b"\n")
        note("nvml", self._process.stdout.readline().decode() or sys.exit("the monitor died"))


class Samples(torch.utils.data.Dataset):
    """Drawn from the generator of whichever process loads them, which must therefore survive."""

    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        features = torch.randn(WIDTH)
        return features, features.sin()


def note(name, text):
    with open(name, "a") as file:
        file.write(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("--bytes", type=int, default=16 << 20)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--monitor", action="store_true")
    options = parser.parse_args()

    note("starts", f"{DEVICE}\n")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    ballast = Ballast(options.bytes)
    monitor = options.monitor and Monitor()
    layers = [nn.Linear(WIDTH, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, WIDTH)]
    model = nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    forked = {"multiprocessing_context": "fork", "pin_memory": DEVICE == "cuda"}
    loader = torch.utils.data.DataLoader(
        Samples(), BATCH, num_workers=options.workers, **(forked if options.workers else {})
    )
    batches = iter(loader)

    for step in range(1, options.steps + 1):
        while int(Path("allowed").read_text()) < step:
            time.sleep(0.02)
        for _ in range(BATCHES_PER_STEP):
            features, targets = (tensor.to(DEVICE) for tensor in next(batches))
            optimizer.zero_grad()
            nn.functional.mse_loss(model(features), targets).backward()
            optimizer.step()
        if monitor:
            monitor.poll()
        state = [*ballast.sums(), *(weight.tolist() for weight in model.parameters())]
        print(f"step {step}:", hashlib.sha256(repr(state).encode()).hexdigest()[:16], flush=True)


if __name__ == "__main__":
    main()
