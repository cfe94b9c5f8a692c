"""A user's own module and datamodule, for configs to name by class path."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, TensorDataset


class Linear(LightningModule):
    def __init__(self, classes: int = 3, rate: float = 0.5):
        super().__init__()
        self.layer, self.rate = torch.nn.Linear(3, classes), rate

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


class Blobs(LightningDataModule):
    """Three unit Gaussians, centred on the axes."""

    def __init__(self, rows: int = 3000):
        super().__init__()
        self.rows = rows

    def _loader(self, seed):
        labels = torch.arange(self.rows) % 3
        noise = torch.randn(self.rows, 3, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(torch.eye(3)[labels] + noise, labels), 500, shuffle=True)

    def train_dataloader(self):
        return self._loader(0)

    def test_dataloader(self):
        return self._loader(1)
