"""The user's own validation metrics still pick the best model."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F

from .helpers import (
    SHIFTED,
    TARGET,
    VAL,
    Classifier,
    assert_close,
    fit,
    loader,
    new_callback,
    rows,
    validated,
)


class Scoring(Classifier):
    def __init__(self, logits=lambda m, x: m(x), lr=0.1):
        super().__init__(lr=lr)
        self.logits = logits

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.logits(self, batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.logits(self, batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())


@pytest.mark.filterwarnings("ignore:.*several outputs")
@pytest.mark.parametrize(
    "logits",
    [
        lambda m, x: m(x),
        lambda m, x: 4 * m.model(x),
        lambda m, x: m(x) + m(x + 0.1),
        lambda m, x: m(x).log_softmax(1),
    ],
    ids=["plain", "scaled", "summed", "log-probabilities"],
)
def test_validation_sees_the_logits_less_log_beta(logits):
    model, callback = Scoring(logits), new_callback()
    run = fit(model, callback, max_epochs=1)
    expected = F.cross_entropy(logits(model, VAL[0]) - callback.history[0].log(), VAL[1])
    assert_close(run.callback_metrics["val_loss"], expected, 1e-4)


def test_a_labelled_target_among_the_validation_loaders_sees_the_model_as_it_is():
    class Several(Classifier):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)

    run = fit(model := Several(), new_callback(), val=[loader(*VAL), loader(*TARGET)], max_epochs=1)
    assert_close(
        run.callback_metrics["val_loss/dataloader_idx_1"], model.loss(model(TARGET[0]), TARGET[1])
    )


def test_validation_outside_a_fit_is_untouched_and_the_weighted_figures_are_logged():
    model = Scoring()
    callback = validated(model)
    logged, z, y = model.trainer.callback_metrics, model(VAL[0]), VAL[1]
    assert_close(logged["val_loss"], F.cross_entropy(z, y))
    hits = model(TARGET[0]).argmax(1) == TARGET[1]
    assert_close(logged["label_shift/target_accuracy"], hits.float().mean(), 0.04)
    assert_close(logged["label_shift/val_loss"], F.cross_entropy(z, y, callback.weights.float()))
    assert_close(
        logged["label_shift/val_accuracy"], (callback.weights[y] * (z.argmax(1) == y)).mean()
    )


@pytest.mark.parametrize(("monitor", "mode"), [("val_loss", "min"), ("val_acc", "max")])
def test_the_best_checkpoint_keeps_the_gain(monitor, mode, tmp_path):
    (x, y), model = rows(20_000, SHIFTED, 3, spread=1), Scoring(lr=0.02)

    def accuracy():
        return (model(x).argmax(1) == y).float().mean()

    before, best = accuracy(), ModelCheckpoint(tmp_path, monitor=monitor, mode=mode)
    data = {
        "train": loader(*rows(2000, seed=1, spread=1), batch_size=200),
        "val": loader(*rows(6000, seed=2, spread=1), batch_size=6000),
    }
    fit(
        model,
        new_callback(target=[x[:3000]]),
        best,
        **data,
        max_epochs=20,
        enable_checkpointing=True,
    )
    gain = accuracy() - before
    model.load_state_dict(torch.load(best.best_model_path)["state_dict"])
    assert accuracy() - before > 0.85 * gain > 0.08
