"""Rows are corrected for the mix of the loader that they come from, unless a mix is pinned."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import labelshift_torch as ls

from .ddp_program import Stream
from .helpers import (
    SHIFTED,
    TARGET,
    TRAIN,
    VAL,
    Classifier,
    assert_close,
    fit,
    loader,
    new_callback,
    rows,
    trainer,
    validated,
)

JANUARY, JUNE = rows(2000, SHIFTED, 3, spread=1), rows(2000, SHIFTED[::-1], 4, spread=1)
SOURCE = loader(*rows(1500, seed=2, spread=1), batch_size=500)


def accuracy(outputs, labels):
    return float((torch.cat(outputs).argmax(1) == labels).float().mean())


def gain(outputs, data):
    return accuracy(outputs, data[1]) - accuracy([Classifier()(data[0])], data[1])


class Declaring(Classifier):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def predict_dataloader(self):
        return loader(JANUARY[0], batch_size=500)


def fitted(**settings):
    model, callback = (
        Declaring(lr=0),
        ls.LabelShiftCallback(reweight=False, correct=True, **settings),
    )
    return model, fit(model, callback, val=SOURCE, max_epochs=1)


def test_each_loader_gets_its_own_mix():
    model, run = fitted()
    one_shot = (batch for batch in loader(JUNE[0], batch_size=100))
    loaders = [loader(JUNE[0]), loader(JANUARY[0]), DataLoader(Stream(JUNE[0]), 100), one_shot]
    for outputs, data in zip(run.predict(model, loaders), (JUNE, JANUARY, JUNE, JUNE), strict=True):
        assert gain(outputs, data) > 0.08


def test_a_loader_is_read_first_and_so_corrected_from_its_first_row():
    model, run = fitted()
    outputs, callback = torch.cat(run.predict(model, loader(JUNE[0]))), run.callbacks[0]
    assert_close(callback.estimate.target_prior, SHIFTED[::-1], 0.06)
    assert_close(outputs, callback.correct(model(JUNE[0])), 1e-4)


def test_a_checkpoint_alone_corrects_new_rows(tmp_path):
    fitted()[1].save_checkpoint(tmp_path / "a.ckpt")
    run = trainer(ls.LabelShiftCallback(correct=True))
    assert (
        gain(run.predict(Classifier(), loader(JUNE[0]), ckpt_path=tmp_path / "a.ckpt"), JUNE) > 0.08
    )


def test_a_given_target_stays():
    model, run = fitted(target=JANUARY[0])
    assert gain(run.predict(model, loader(JUNE[0])), JUNE) < -0.1


def test_changed_buffers_make_a_changed_model():
    model = Classifier()
    model.model = nn.Sequential(nn.BatchNorm1d(4), model.model)
    callback = validated(model, correct=True)
    run = model.trainer
    model.model[0].running_mean[0] = 2
    with pytest.raises(ValueError, match="buffers"):
        callback.export(model)
    corrected = torch.cat(run.predict(model, loader(TARGET[0])))
    assert_close(corrected.exp(), validated(model).correct(model.eval()(TARGET[0])).exp(), 0.03)


class FitOnly(L.LightningDataModule):
    def setup(self, stage):
        self.splits = (TRAIN, VAL) if stage == "fit" else None

    def train_dataloader(self):
        return loader(*self.splits[0])

    def val_dataloader(self):
        return loader(*self.splits[1])

    def predict_dataloader(self):
        return loader(TARGET[0])


@pytest.mark.parametrize("how", ["loaders", "datamodule", "datamodule and a new Trainer"])
def test_predicting_from_the_best_weights(how, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="epoch", save_weights_only=True)  # the first epoch's
    model, callback = Classifier(lr=1), new_callback(correct=True)
    run = trainer(callback, best, enable_checkpointing=True, max_epochs=3)
    if how == "loaders":
        run.fit(model, loader(*TRAIN), loader(*VAL))
        outputs = run.predict(model, loader(TARGET[0]), ckpt_path="best")
    else:
        run.fit(model, FitOnly())
        run = run if how == "datamodule" else trainer(new_callback(correct=True))
        outputs = run.predict(model, datamodule=FitOnly(), ckpt_path=best.best_model_path)
    assert_close(torch.cat(outputs).exp(), validated(model).correct(model(TARGET[0])).exp(), 0.06)


def test_the_report_shows_the_weights_in_use():
    callback = validated(Classifier(), class_names=["cat", "dog", "fox"])
    assert f"uses these weights: cat {callback.weights[0]:.2f}, dog" in callback.report()
