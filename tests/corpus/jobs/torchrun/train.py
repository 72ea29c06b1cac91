"""Two ranks that average their gradients over gloo's TCP connections."""

import sys

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1))
)
optimizer = torch.optim.Adam(model.parameters())
with open(f"rank-{rank}.log", "w") as log:
    for step in range(1000 * int(sys.argv[1])):
        batch = torch.randn(256, 256)
        loss = nn.functional.mse_loss(model(batch), batch[:, :8].sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(step, loss.item(), file=log, flush=True)
        if rank == 0 and step % 20 == 0:
            print(step, loss.item(), flush=True)
torch.save(model.module.state_dict(), f"rank-{rank}.pt")
distributed.destroy_process_group()
