"""β is relative to the mix that the loss sees, with no argument."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from labelshift_torch.engine import label_counts

from .helpers import (
    UNIFORM,
    VAL,
    Classifier,
    Counted,
    Recorder,
    assert_close,
    expected_prior,
    fit,
    loader,
    new_callback,
    rows,
    trainer,
)

TAILED = (0.05, 0.15, 0.8)
X, Y = rows(400, TAILED, seed=5)
ORDER = Y.argsort()
BALANCING = 1 / torch.tensor(TAILED)[Y]


class Opaque(Dataset):
    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return X[ORDER[index]], int(Y[ORDER[index]])


class Listed(Opaque):
    targets = Y[ORDER].tolist()

    def __init__(self):
        self.reads = []

    def __getitem__(self, index):
        self.reads.append(index)
        return super().__getitem__(index)


class Mislisted(Opaque):
    targets = (2 - Y[ORDER]).tolist()  # as under a target_transform


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def first_weights(train, **settings):
    callback = new_callback(shrink=False, **settings)
    recorder = Recorder(callback)
    fit(Classifier(lr=0), callback, recorder, train=train)
    return recorder.weights[0], callback


BALANCED_ROWS = [i for k in range(3) for i in (k == Y).nonzero()[:20, 0].tolist()]
LOADERS = {
    "tensors": (loader(X, Y, shuffle=True, drop_last=True), TAILED),
    "opaque and sorted": (DataLoader(Opaque(), 64), TAILED),
    "wrongly listed": (DataLoader(Mislisted(), 64), TAILED),
    "joined": (DataLoader(ConcatDataset([Listed(), Listed()]), 64), TAILED),
    "not a DataLoader": (Counted(list(loader(X, Y))), TAILED),
    "ready batches": (DataLoader(list(loader(X, Y)), None), TAILED),
    "subset": (DataLoader(Subset(TensorDataset(X, Y), BALANCED_ROWS), 64), UNIFORM),
    "weighted sampler": (loader(X, Y, sampler=WeightedRandomSampler(BALANCING, 200)), UNIFORM),
    "weighted and opaque": (
        DataLoader(Opaque(), 64, sampler=WeightedRandomSampler(BALANCING[ORDER], 200)),
        UNIFORM,
    ),
    "subset sampler": (loader(X, Y, sampler=SubsetRandomSampler(BALANCED_ROWS)), UNIFORM),
    "batch sampler": (DataLoader(TensorDataset(X, Y), batch_sampler=[BALANCED_ROWS] * 2), UNIFORM),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_first_step_is_already_right(name):
    train, mix = LOADERS[name]
    weights, callback = first_weights(train)
    assert_close(weights, expected_prior() / torch.tensor(mix), 1e-4)
    assert_close(callback.estimate.source_prior, mix)


def test_listed_labels_spare_reading_the_rows():
    data = Listed()
    callback = new_callback()
    fit(Classifier(), callback, train=DataLoader(data, 4), max_steps=1)
    assert len(data.reads) < 150
    assert_close(callback.estimate.source_prior, TAILED)


def test_a_large_opaque_data_set_is_sampled_and_then_counted(monkeypatch):
    monkeypatch.setattr(label_counts, "ROWS_READ", 0)
    monkeypatch.setattr(label_counts, "ROWS_READ_A_CLASS", 50)
    weights, callback = first_weights(DataLoader(Opaque(), 64))
    assert_close(expected_prior() / weights, TAILED, 0.06)
    assert_close(callback.estimate.source_prior, TAILED)


@pytest.mark.parametrize("reweight", [True, False])
def test_a_stream_is_counted_as_it_goes(reweight):
    callback = new_callback(shrink=False, reweight=reweight)
    recorder = Recorder(callback)
    fit(Classifier(lr=0), callback, recorder, train=DataLoader(Stream(), 64), max_epochs=1)
    assert_close(expected_prior() / recorder.weights[1], TAILED, 0.1)
    assert_close(callback.estimate.source_prior, TAILED)


@pytest.mark.parametrize("every", [1, None])
def test_rows_that_the_step_drops_do_not_count(every):
    class Balancing(Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0][BALANCED_ROWS]), batch[1][BALANCED_ROWS])

    callback = new_callback(every=every)
    fit(Balancing(), callback, train=loader(X, Y, batch_size=400))
    assert_close(callback.estimate.source_prior, UNIFORM)


def test_a_reloaded_loader_is_read_again():
    class Deferred(Classifier):
        def train_dataloader(self):
            return LOADERS["subset" if self.current_epoch else "tensors"][0]

    callback = new_callback(shrink=False)
    recorder = Recorder(callback)
    run = trainer(callback, recorder, reload_dataloaders_every_n_epochs=1)
    run.fit(Deferred(lr=0), val_dataloaders=loader(*VAL))
    assert_close(recorder.weights[-1], 3 * expected_prior())


def test_a_given_mix_wins():
    weights, _ = first_weights(loader(X, Y), train_prior=[2, 1, 1])
    assert_close(weights, expected_prior() / torch.tensor([0.5, 0.25, 0.25]))


@pytest.mark.parametrize("stream", [False, True])
def test_weights_average_one_over_the_training_rows_when_a_class_has_none(stream):
    x, y = X[Y > 0], Y[Y > 0]
    train = iter(list(loader(x, y))) if stream else loader(x, y)
    callback = new_callback(class_names=["cat", "dog", "eel"])
    with pytest.warns(UserWarning, match="no training row.*: cat$"):
        fit(Classifier(lr=0), callback, train=train, max_epochs=1)
    assert_close(callback.weights[y].mean(), 1, 0.01)
    assert_close(callback.weights[0], 1, 0.01)
    assert callback.weights[1] > 5 * callback.weights[2]
