"""The benchmark's job: a transformer that learns Python's library, and then waits for orders.

Usage: trainer.py GIGABYTES full|lora. It carries out the word in the file `order`, then removes it.
The file `pause` then holds the longest time for which it stood still since the order before.
"""

import inspect
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrize

WIDTH, CONTEXT, RANK = 768, 64, 8
BLOCK = 1 << 20
LAYER_BYTES = 12 * WIDTH * WIDTH * 4
INTERPRETER_BYTES = 0.3e9


class Adapter(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.down = nn.Parameter(torch.randn(RANK, weight.shape[1]) / RANK)
        self.up = nn.Parameter(torch.zeros(weight.shape[0], RANK))

    def forward(self, weight):
        return weight + self.up @ self.down


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 50)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, activation="gelu", norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text):
        state = self.tokens(text) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            state = layer(state, mask, is_causal=True)
        return self.head(state)


def build(gigabytes, method):
    # Full training keeps a gradient and two moments beside each weight.
    copies = 4 if method == "full" else 1.3
    model = Model(max(1, round((gigabytes * 1e9 - INTERPRETER_BYTES) / copies / LAYER_BYTES)))
    if method == "lora":
        model.requires_grad_(False)
        for attention in (layer.self_attn for layer in model.layers):
            adapter = Adapter(attention.in_proj_weight)
            parametrize.register_parametrization(attention, "in_proj_weight", adapter)
    return model


def train():
    start = random.randrange(len(corpus) - CONTEXT - 1)
    text = corpus[start : start + CONTEXT + 1]
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(text[:-1]), text[1:]).backward()
    optimizer.step()


def scribble():
    """Changes 5% of the process's memory, in blocks of 1 MiB at random places in its tensors."""
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    weights = [tensor for weight in model.parameters() for tensor in (weight.data, weight.grad)]
    blocks = [
        block
        for tensor in (*weights, *moments)
        for block in tensor.view(-1).split(BLOCK // 4)
        if block.nbytes == BLOCK
    ]
    memory = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024
    for block in random.sample(blocks, round(0.05 * memory / BLOCK)):
        block.mul_(1.001)


random.seed(0)
torch.manual_seed(0)
corpus = torch.tensor(list(inspect.getsource(inspect).encode()))
model = build(float(sys.argv[1]), sys.argv[2])
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
for _ in range(3):
    train()
order, pause, awake = Path("order"), 0, time.monotonic()
while True:
    time.sleep(0.01)
    ordered, now = order.exists(), time.monotonic()
    pause, awake = max(pause, now - awake), now
    if ordered:
        {"answer": lambda: None, "train": train, "scribble": scribble}[order.read_text()]()
        Path("pause").write_text(str(pause))
        pause, awake = 0, time.monotonic()
        order.unlink()
