import sys

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 256), nn.Dropout(0.1), nn.GELU(), nn.Linear(256, 1)
        )

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[0].sum(1, keepdim=True))
        self.log("loss", loss)
        print(self.global_step, loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
torch.set_num_threads(1)
loader = DataLoader(TensorDataset(torch.randn(32 * 500, 64)), 32, shuffle=True, num_workers=1)
trainer = lightning.Trainer(
    max_epochs=4 * int(sys.argv[1]), logger=CSVLogger("logs"), enable_progress_bar=False
)
trainer.fit(Regression(), loader)
