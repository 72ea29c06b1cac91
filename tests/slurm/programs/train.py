"""An ordinary training script. Each step takes a second, until there is a file `go`."""

import os
import sys
import time

import torch
from torch import nn

steps = int(sys.argv[1])
with open("starts", "a") as starts:
    starts.write("x")

torch.manual_seed(0)
torch.set_num_threads(1)
inputs = torch.randn(512, 32)
data = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
loader = torch.utils.data.DataLoader(data, batch_size=128, shuffle=True)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())

for step in range(steps):
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"step {step}: loss {loss.item():.9f}", flush=True)
    time.sleep(0 if os.path.exists("go") else 1)
print("weights", sum(weight.double().sum().item() for weight in model.parameters()))
