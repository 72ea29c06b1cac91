"""A tiny model, fed by DataLoader workers under spawn. It knows nothing of Reprise."""

import torch
from steps import pause, started
from torch.utils.data import DataLoader, TensorDataset


def main():
    started()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    inputs = torch.randn(96, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = DataLoader(
        data, 8, True, num_workers=2, multiprocessing_context="spawn", persistent_workers=True
    )
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.ReLU(), torch.nn.Linear(16, 1)
    )
    for epoch in range(3):
        for number, (batch, target) in enumerate(loader):
            model.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(batch), target)).backward()
            with torch.no_grad():
                for weights in model.parameters():
                    weights.sub_(0.02 * weights.grad)
            print(epoch, number, loss.item().hex())
            if number == 5:
                pause(epoch)


if __name__ == "__main__":
    main()
