"""Deterministic distributed training under torchrun.

It ends after the step that the file `last` names. Rank 0 prints every rank's loss at each step.
"""

import argparse
import contextlib
import ctypes
import datetime
import importlib
import os
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WIDTH = 256


def versions():
    nccl = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(nccl))
    return f"PyTorch {torch.__version__}, NCCL {nccl.value or 'unknown'}"


def join(timeout, one_gpu):
    """Returns the device. Without CUDA, GPU_CHECK_BACKEND names a module that plays NCCL."""
    if one_gpu:  # NCCL refuses two ranks of one host on one GPU.
        os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
    if not torch.cuda.is_available():
        importlib.import_module(os.environ["GPU_CHECK_BACKEND"])
        dist.init_process_group("standin", timeout=timeout)
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", 0 if one_gpu else RANK))
    dist.init_process_group("nccl", timeout=timeout, device_id=device)
    return device


def pass_on(features):
    """From the first half of the ranks to the second, as between the stages of a pipeline."""
    if RANK < SIZE // 2:
        dist.send(features, RANK + SIZE // 2)
        return features
    dist.recv(earlier := torch.empty_like(features), RANK - SIZE // 2)
    return features + earlier


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["ddp", "fsdp", "pipeline"])
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--one-gpu", action="store_true")
    options = parser.parse_args()
    with open("starts", "a") as starts:
        starts.write(f"{RANK}\n")
    if RANK == 0:
        print("versions:", versions(), flush=True)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    device, group = join(datetime.timedelta(seconds=options.timeout), options.one_gpu), None
    if options.kind == "pipeline":
        group, _ = dist.new_subgroups(SIZE // 2)
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)]
    model = nn.Sequential(*layers).to(device)
    if options.kind == "fsdp":
        for part in (layers[0], layers[2], model):
            fully_shard(part)
    else:
        model = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=1)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(RANK)

    step, last = 0, 1
    while step < last:
        step += 1
        features = torch.randn(16, WIDTH, device=device)
        features = pass_on(features) if options.kind == "pipeline" else features
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(features), features.sin())).backward()
        optimizer.step()
        shared = torch.zeros(SIZE + 1, device=device)
        shared[RANK], shared[SIZE] = loss.detach(), RANK == 0 and int(Path("last").read_text())
        dist.all_reduce(shared)
        *losses, last = shared.tolist()
        if RANK == 0:
            print(f"step {step}:", *losses, flush=True)
    dist.barrier(dist.new_group())  # A communicator that is made after the last restore.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
