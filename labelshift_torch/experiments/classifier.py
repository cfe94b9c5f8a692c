"""The LightningModule around a built-in network. It knows nothing of label shift."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from .settings import Phase

WARM_UP_SHARE = 0.2


class Classifier(LightningModule):
    def __init__(self, network: nn.Module, phase: Phase) -> None:
        super().__init__()
        self.network, self.phase = network, phase

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> None:
        x, y = batch
        self.log("val_loss", nn.functional.cross_entropy(self(x), y))

    def configure_optimizers(self) -> Any:
        phase, steps = self.phase, self.trainer.estimated_stepping_batches
        settings: dict[str, Any] = {"lr": phase.learning_rate, "weight_decay": phase.weight_decay}
        if phase.optimizer == "sgd":
            settings |= {"momentum": phase.momentum, "nesterov": phase.momentum > 0}
        kind = torch.optim.SGD if phase.optimizer == "sgd" else torch.optim.AdamW
        optimizer = kind(self.parameters(), **settings)
        if phase.schedule == "constant":
            return optimizer
        rising = WARM_UP_SHARE * steps if phase.schedule == "one-cycle" else 0

        def factor(step: int) -> float:
            return (
                min(1, (step + 1) / rising) if step < rising else (steps - step) / (steps - rising)
            )

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
