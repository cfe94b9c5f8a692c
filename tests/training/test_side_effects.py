"""The callback leaves training and the module as it found them."""

import copy
import pickle
import random

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from .helpers import (
    TARGET,
    TRAIN,
    VAL,
    Classifier,
    Data,
    fit,
    loader,
    new_callback,
    parameters,
    trainer,
)


class Noisy(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.rng = x, y, np.random.default_rng(0)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.rng.random() + torch.rand(()) - 2
        return self.x[index] + 0.1 * noise, self.y[index]


class Stochastic(Classifier):
    def __init__(self):
        super().__init__()
        self.frozen = nn.BatchNorm1d(4).eval()
        self.model = nn.Sequential(self.frozen, nn.BatchNorm1d(4), nn.Dropout(0.2), self.model)


@pytest.mark.parametrize(
    ("options", "sanity"), [({}, 2), ({"num_workers": 1, "persistent_workers": True}, 0)]
)
def test_without_reweighting_training_is_bit_identical(options, sanity):
    def run(*callbacks):
        L.seed_everything(0, verbose=False)
        own = {} if options else {"generator": torch.Generator().manual_seed(1)}
        train = DataLoader(Noisy(*TRAIN), 32, shuffle=True, **own, **options)
        model = Stochastic()
        val = DataLoader(Noisy(*VAL), 100, **options)
        done = fit(model, *callbacks, train=train, val=val, num_sanity_val_steps=sanity)
        assert not model.frozen.training
        return [*model.state_dict().values(), done.callback_metrics["val_loss"], torch.rand(1)]

    target = DataLoader(Noisy(*TARGET), 64, shuffle=True)
    for plain, ours in zip(run(), run(new_callback(target=target, reweight=False)), strict=True):
        assert torch.equal(plain, ours)


class Breaking(Classifier):
    broken = None

    def forward(self, x):
        if self.broken == self.trainer.state.stage and self.global_step:
            raise KeyError("broken")
        return self.model(x)

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.broken == "ends the epoch" and batch_idx else None

    def on_train_epoch_end(self):
        pickle.dumps(self)
        assert F.cross_entropy.__module__ == "torch.nn.functional"


@pytest.mark.parametrize("broken", [None, "train", "validate", "predict", "ends the epoch"])
def test_nothing_stays_patched(broken):
    model, callback = Breaking(), new_callback(correct=True)
    model.broken = broken
    run, functions, raised = trainer(callback), dict(vars(F)), False
    try:
        run.fit(model, Data())
        run.predict(model, loader(TARGET[0]))
    except KeyError:
        raised = True
    assert raised == (broken in ("train", "validate", "predict"))
    assert vars(F) == functions
    for owner in (run.strategy, run.precision_plugin, *model.modules()):
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]
    assert model.state_dict().keys() == Classifier().state_dict().keys()
    for clone in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert torch.equal(parameters(clone(model)), parameters(model))
        assert torch.equal(clone(callback).weights, callback.weights)
