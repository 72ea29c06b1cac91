"""Data-parallel training over gloo. At steps 20 and 40 it waits for a file `go-STEP`."""

import os
import time

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
rank = distributed.get_rank()
with open("starts", "a") as starts:
    starts.write("x")
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
)
optimizer = torch.optim.Adam(model.parameters())
for step in range(60):
    batch = torch.randn(64, 32)
    loss = nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step}: {loss.item():.9f}", flush=True)
    # The ranks keep talking, so that a checkpoint finds messages on their way.
    waiting = torch.ones(1) if step in (20, 40) else None
    while waiting:
        time.sleep(0.05)
        waiting.fill_(not os.path.exists(f"go-{step}"))
        distributed.all_reduce(waiting)
with open(f"weights-{rank}", "w") as file:
    print(sum(weight.double().sum().item() for weight in model.parameters()), file=file)
distributed.destroy_process_group()
