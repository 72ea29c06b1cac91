"""`train.py SIZE START_METHOD`: each epoch has new workers, whose batches come in shared memory."""

import logging
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __init__(self, count):
        self.patterns = torch.randn(10, 3, 32, 32)
        self.labels = torch.randint(10, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        label = self.labels[index]
        return self.patterns[label] + 8 * torch.randn(3, 32, 32), label


def main(size, method):
    logging.basicConfig(filename="train.log", level=logging.INFO)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(
        Pictures(32 * 250 * size), 32, shuffle=True, num_workers=2, multiprocessing_context=method
    )
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(16 * 30 * 30, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for epoch in range(2):
        for step, (pictures, labels) in enumerate(loader):
            loss = nn.functional.cross_entropy(model(pictures), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            logging.info("epoch %d step %d loss %r", epoch, step, loss.item())
            if step % 10 == 0:
                print(epoch, step, loss.item(), flush=True)
        torch.save(model.state_dict(), f"epoch-{epoch}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
