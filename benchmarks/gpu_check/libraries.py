"""Usage: libraries.py STEPS KIND. Like job.py, with other ways to use a GPU.

Each kind is a generator, which yields its state after each step.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


def _seeded_torch():
    import torch

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    return torch


def _training(torch, model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
        yield [weight.flatten()[:64].tolist() for weight in model.parameters()]


def compiled():
    """Triton's kernels, the compiler's own processes, and CUDA graphs."""
    torch = _seeded_torch()
    layers = [torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 64)]
    model = torch.compile(torch.nn.Sequential(*layers).cuda(), mode="reduce-overhead")
    return _training(torch, model, lambda m: m(torch.randn(16, 64, device="cuda")).square().mean())


def expandable():
    """Memory from the driver's virtual memory calls, cuDNN, pinned memory and a second stream."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    torch = _seeded_torch()
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.Conv2d(32, 3, 3)).cuda()
    stream, pinned, kept = torch.cuda.Stream(), torch.empty(16, 3, 64, 64, pin_memory=True), []

    def loss_of(model):
        with torch.cuda.stream(stream):
            images = pinned.normal_().to("cuda", non_blocking=True)
        stream.synchronize()
        kept.append(torch.randn(1 << 23, device="cuda"))  # So that it maps more after a restore.
        return model(images).square().mean() * sum(each[-1] for each in kept)

    return _training(torch, model, loss_of)


def transformers():
    """bfloat16, and attention's own kernels."""
    torch = _seeded_torch()
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2)).cuda()

    def loss_of(model):
        tokens = torch.randint(1000, (4, 128), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    return _training(torch, model, loss_of)


def jax():
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.02"
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
    import jax

    key = jax.random.key(0)
    state = jax.random.normal(key, (512, 512))
    advance = jax.jit(lambda x, key: jax.numpy.tanh(x @ jax.random.normal(key, x.shape) / 16))
    while True:
        key, next_key = jax.random.split(key)
        state = advance(state, next_key)
        yield state[0].tolist()


def cupy():
    """Kernels that are compiled as it runs, cuRAND and cuFFT."""
    import cupy

    generator, state = cupy.random.RandomState(0), 0
    while True:
        state = cupy.fft.fft2(state + generator.randn(512, 512)).real / 512
        yield state[0].tolist()


KINDS = {
    "compiled": (compiled, "import triton, torch; torch.cuda.init()"),
    "expandable": (expandable, "import torch; torch.cuda.init()"),
    "transformers": (transformers, "import transformers, torch; torch.cuda.init()"),
    "jax": (jax, "import jax; jax.devices('gpu')"),
    "cupy": (cupy, "import cupy; cupy.cuda.Device().use()"),
}
"""Each with a program that fails where it cannot run."""

if __name__ == "__main__":
    with open("starts", "a") as starts:
        starts.write("started\n")
    states = KINDS[sys.argv[2]][0]()
    for step in range(1, int(sys.argv[1]) + 1):
        while int(Path("allowed").read_text()) < step:
            time.sleep(0.02)
        digest = hashlib.sha256(repr(next(states)).encode()).hexdigest()
        print(f"step {step}:", digest[:16], flush=True)
