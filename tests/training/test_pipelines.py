"""The user's loaders, hooks and attributes are honoured, and come back as they were."""

from collections import deque
from itertools import chain, repeat
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset

import labelshift_torch as ls

from .helpers import (
    SHIFTED,
    TARGET,
    TRAIN,
    VAL,
    Classifier,
    Recorder,
    assert_close,
    by_numpy,
    expected_prior,
    fit,
    loader,
    network,
    new_callback,
    parameters,
    rows,
    trainer,
    validated,
)
from .test_lifecycle import Data
from .test_wiring import Steps, preprocess


class OpensOnFirstUse(Dataset):
    def __init__(self):
        self.targets, self.opened_here = TRAIN[1].tolist(), False

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.opened_here = True  # a file handle here would be shared by all later workers
        return TRAIN[0][index], self.targets[index]


def test_a_data_set_with_workers_is_never_read_in_the_main_process():
    train, val, target = data = [OpensOnFirstUse() for _ in range(3)]
    train, val, target = (DataLoader(part, 100, num_workers=1) for part in data)
    fit(
        Classifier(),
        new_callback(target=target),
        train=train,
        val=val,
        max_epochs=1,
        num_sanity_val_steps=0,
    )
    assert not any(part.opened_here for part in data)


@pytest.mark.parametrize("holder", ["class", "instance", "closure"])
def test_a_one_shot_training_iterable_is_not_used_up(holder):
    source = iter(loader(*TRAIN))

    class Once:
        batches = source if holder == "class" else None

        def __len__(self):
            return 3

        def __iter__(self):
            yield from source

    train = Once()
    train.own = source if holder == "instance" else None
    assert fit(Classifier(), new_callback(), train=train, max_epochs=1).global_step == 3


def test_an_endless_sampler():
    class Endless(Sampler):
        def __iter__(self):
            return chain.from_iterable(repeat(range(192)))

    callback = new_callback()
    run = fit(
        Classifier(),
        callback,
        train=loader(*TRAIN, sampler=Endless()),
        max_epochs=-1,
        max_steps=4,
        val_check_interval=2,
    )
    assert run.global_step == 4
    assert_close(callback.estimate.source_prior, [1 / 3] * 3, 1e-3)


@pytest.mark.parametrize("options", [{"limit_train_batches": 1}, {"overfit_batches": 1}])
def test_only_the_batches_that_train_are_counted(options):
    first, rest = rows(100, SHIFTED, 5), rows(300, seed=6)
    train, callback = (
        loader(*map(torch.cat, zip(first, rest, strict=True)), batch_size=100),
        new_callback(shrink=False),
    )
    recorder = Recorder(callback)
    fit(Classifier(lr=0), callback, recorder, train=train, max_epochs=1, **options)
    assert_close(recorder.weights[0], callback.estimate.target_prior / torch.tensor(SHIFTED))


def test_the_default_targets_limit_and_the_fall_back_to_the_test_loader():
    class Raising(Data):
        def predict_dataloader(self):
            raise NotImplementedError

    trainer(callback := ls.LabelShiftCallback(), limit_test_batches=2).validate(
        Classifier(), Raising(), verbose=False
    )
    assert callback.estimate.num_target == 128


def test_a_batch_sampler_keeps_its_groups():
    groups, sizes, model = [list(range(150)), list(range(150, 400))], [], Classifier()
    model.model.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    validated(
        model,
        loader(*VAL, batch_size=300),
        target=DataLoader(TensorDataset(TARGET[0]), batch_sampler=groups),
    )
    assert sizes == [300, 150, 250]


def test_any_indexable_data_set_is_batched():
    class Table:  # like Hugging Face's, it also iterates over single rows
        def __len__(self):
            return 400

        def __getitem__(self, index):
            return {"image": TARGET[0][index]}

        def __iter__(self):
            return map(self.__getitem__, range(400))

    assert_close(validated(Classifier(), target=Table()).estimate.target_prior, expected_prior())


def test_attributes_of_any_size_and_container_come_back():
    class Keeping(Classifier):
        def __init__(self):
            super().__init__()
            self.large, self.array = torch.zeros(2_000_000), np.zeros(1)
            self.model.recent, self.meter = deque(), SimpleNamespace(nested={"rows": [[0]]})

        def validation_step(self, batch, batch_idx):
            self.large[0] += 1
            self.array += 1
            self.model.recent.append(None)
            self.meter.nested["rows"][0][0] += 1
            self(preprocess(batch[0]))

    fit(model := Keeping(), new_callback(), max_epochs=1, num_sanity_val_steps=0)
    assert [
        model.large[0],
        model.array[0],
        len(model.model.recent),
        model.meter.nested["rows"][0][0],
    ] == [5] * 4


def test_state_that_exists_only_during_a_validation_epoch():
    class Swapping(Classifier):
        def on_validation_epoch_start(self):
            self.centre = 0.5
            self.model.bias.data += torch.tensor([1.0, 0, 0])

        def validation_step(self, batch, batch_idx):
            self((batch[0] - self.centre).tanh())

        def on_validation_epoch_end(self):
            del self.centre
            self.model.bias.data -= torch.tensor([1.0, 0, 0])

    fit(model := Swapping(lr=0), callback := new_callback(), max_epochs=1)
    assert_close(callback.history[0], callback.history[1])
    assert_close(parameters(model), parameters(network()))


def test_a_step_that_takes_any_arguments_and_batches_that_are_none():
    class Loose(Classifier):
        def validation_step(self, *args):
            batch, _ = args
            return None if batch is None else self(preprocess(batch[0]))

    def with_gaps(*tensors):
        return DataLoader([None, *loader(*tensors), None], None, collate_fn=lambda batch: batch)

    fit(
        Loose(lr=0),
        callback := new_callback(target=with_gaps(TARGET[0])),
        val=with_gaps(*VAL),
        max_epochs=1,
    )
    assert_close(callback.history[0], callback.history[1])
    assert_close(callback.estimate.target_prior, expected_prior(lambda x: network()(preprocess(x))))


def test_a_combined_loader_of_one():
    class Named(Classifier):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch["source"], batch_idx)

    for run in (fit, None):
        val, callback = (
            CombinedLoader({"source": loader(*VAL)}, "max_size_cycle"),
            new_callback(seed=np.int64(1)),
        )
        fit(Named(lr=0), callback, val=val) if run else trainer(callback).validate(
            Named(), val, verbose=False
        )
        assert_close(callback.estimate.target_prior, expected_prior())


def test_two_callbacks_keep_their_own_state(tmp_path):
    def pair():
        return new_callback(), new_callback(target=rows(400, SHIFTED[::-1], 8)[0], reweight=False)

    first, second = pair()
    fit(model := Classifier(), first, second, max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    assert_close(first.estimate.target_prior, expected_prior(model))
    assert_close(second.estimate.target_prior, SHIFTED[::-1], 0.08)
    again = pair()
    trainer(*again).predict(Classifier(), loader(TARGET[0]), ckpt_path=tmp_path / "a.ckpt")
    for old, new in zip((first, second), again, strict=True):
        assert_close(new.weights, old.weights)


@pytest.mark.filterwarnings("ignore:.*not on the batch's labels")
@pytest.mark.parametrize("order", [1, -1])
def test_of_several_training_loaders_only_the_class_loss_is_weighted(order):
    class TwoTasks(Classifier):
        def __init__(self, weights=None):
            super().__init__(outputs=2)
            self.domain, self.weights = network(2), weights

        def training_step(self, batch, batch_idx):
            (x, y), (other, domain) = batch[::order]
            losses = F.cross_entropy(self(x), y, reduction="none")
            scale = 1 if self.weights is None else next(self.weights)[y].float()
            return (scale * losses).mean() + F.cross_entropy(self.domain(other), domain)

    train = [loader(*rows(128, (0.5, 0.5), 1)), loader(*rows(128, (0.2, 0.8), 2))][::order]
    data, callback = (
        {"train": train, "val": loader(*rows(200, (0.5, 0.5)))},
        new_callback(target=rows(400, (0.9, 0.1))[0]),
    )
    fit(model := TwoTasks(), callback, recorder := Recorder(callback), **data)
    fit(twin := TwoTasks(iter(recorder.weights)), **data)
    assert_close(parameters(model), parameters(twin))
    assert_close(callback.estimate.source_prior, [0.5, 0.5])


def test_with_both_functions_given_the_logits_are_corrected():
    model = Steps(lambda m, b: m(b[0]), lambda b: b[1] - 1)
    model.model = nn.Sequential(nn.Identity(), model.model)
    hints = {"logits_fn": lambda m, b: m.model(b[0]), "labels_fn": lambda b: b[1] - 1}
    callback = validated(model, loader(VAL[0], VAL[1] + 1), correct=True, **hints)
    assert_close(callback.estimate.target_prior, by_numpy(model(VAL[0]), VAL[1], model(TARGET[0])))
    assert_close(
        torch.cat(trainer(callback).predict(model, loader(TARGET[0]))),
        callback.correct(model(TARGET[0])),
        1e-4,
    )
