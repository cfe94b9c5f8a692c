"""Both import names of Lightning, with their Trainers and LightningCLI."""

import importlib

import pytest
import torch
from torch.nn import functional as F

from .helpers import TARGET, TRAIN, VAL, assert_close, expected_prior, loader, network

CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  enable_progress_bar: false
  enable_checkpointing: false
  logger: false
  callbacks:
    - class_path: labelshift_torch.LabelShiftCallback
      init_args: {method: bbse-hard, reweight: logits, correct: true, class_names: [a, b, c]}
"""


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_yaml_file_adds_the_callback(package, tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    lightning = pytest.importorskip(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return loader(*TRAIN)

        def val_dataloader(self):
            return loader(*VAL)

        def predict_dataloader(self):
            return loader(TARGET[0])

    (tmp_path / "fit.yaml").write_text(CONFIG)
    monkeypatch.setattr("sys.argv", ["main.py"])
    cli = importlib.import_module(f"{package}.cli").LightningCLI(
        Module, args=["fit", "--config", str(tmp_path / "fit.yaml")], seed_everything_default=False
    )
    callback = cli.trainer.callbacks[0]
    assert (callback.estimate.method, callback.estimate.class_names[2]) == ("bbse-hard", "c")
    assert_close(callback.estimate.target_prior, expected_prior(), 0.06)
