"""Runs every distributed case in one group of processes, and saves each rank's results."""

import copy
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import labelshift_torch as ls
from labelshift_torch.estimators.names import METHODS

from . import changed_inputs as camera
from .helpers import SHIFTED, Classifier, loader, network, new_callback, parameters, rows, trainer

# No size divides by 2 or by 3. Validation is sorted, so that ranks see different classes.
TRAIN, TARGET = rows(97, (0.2, 0.3, 0.5), 1), rows(211, SHIFTED, 3)[0]
X, Y = rows(101, seed=2)
X, Y = X[Y.argsort()], Y.sort().values


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


class Sharded(Classifier):
    """Splits validation itself: unevenly, and with nothing for a third rank."""

    def __init__(self, streamed):
        super().__init__(lr=0)
        self.streamed, self.allow_zero_length_dataloader_with_multiple_devices = streamed, True

    def val_dataloader(self):
        cuts = [0, 101] if self.trainer.world_size == 1 else [0, 60, 101, 101]
        ours = slice(*cuts[self.global_rank : self.global_rank + 2])
        if self.streamed:
            return DataLoader(Stream(X[ours], Y[ours]), 25)
        return loader(X[ours], Y[ours], batch_size=25)


SENTENCES = (
    X[torch.arange(95) * 37 % 101].view(-1, 5, 4),
    Y[torch.arange(95) * 37 % 101].view(-1, 5),
)


def time_first(examples):
    return [torch.stack(parts, 1) for parts in zip(*examples, strict=True)]


class TimeFirst(Classifier):
    def loss(self, logits, y):
        return super().loss(logits.flatten(0, 1), y.flatten())


def run_cases(**options):
    results = {}

    def case(name, model=None, train=None, val=None, fit=True, extra=(), **settings):
        model = Classifier(lr=0) if model is None else model
        callback = new_callback(**{"target": loader(TARGET, batch_size=32), **settings})
        run = trainer(callback, max_epochs=1, **options, **dict(extra))
        if val is None and not isinstance(model, Sharded):
            val = loader(X, Y, batch_size=16)
        if fit:
            run.fit(model, train or loader(*TRAIN, shuffle=True, batch_size=20), val)
        else:
            run.validate(model, val, verbose=False)
        found = callback.estimate
        results[name] = [callback.history, torch.tensor([found.num_source, found.num_target])]
        return run, callback

    for method in METHODS:
        case(method, method=method, fit=method == "bbse")
    case("21 rows", val=loader(X[::5], Y[::5], batch_size=4), fit=False)
    case("empty target shards", target=loader(TARGET[:5]))
    case("capped", target=loader(TARGET, shuffle=True), max_target_rows=100)
    case(
        "unsharded streams", val=DataLoader(Stream(X, Y), 16), target=DataLoader(Stream(TARGET), 9)
    )
    case("sampler", train=loader(*TRAIN, sampler=WeightedRandomSampler(1.0 + TRAIN[1], 97)))
    own = {"use_distributed_sampler": False, "num_sanity_val_steps": 0}
    case("uneven streams", Sharded(streamed=True), extra=own)
    case("uneven loaders", Sharded(streamed=False), extra=own)
    case("uneven loaders, validate", Sharded(streamed=False), fit=False, extra=own)

    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), options.get("devices", 1)
    case("a target that is sharded already", target=loader(TARGET[rank::ranks]), fit=False)
    sentences = [
        DataLoader(TensorDataset(*part), 4, collate_fn=time_first)
        for part in (SENTENCES, [TARGET[:210].view(-1, 5, 4)])
    ]
    case("time first", TimeFirst(lr=0), val=sentences[0], target=sentences[1], fit=False)
    sharded = Sharded(streamed=False)
    run, callback = case("a second fit", sharded, extra={"use_distributed_sampler": False})
    run.fit_loop.max_epochs = 2
    run.fit(sharded, loader(*TRAIN))
    results["a second fit"].append(callback.history)
    balanced = Classifier(lr=0)
    balanced.loss = nn.CrossEntropyLoss(1 / torch.tensor([0.2, 0.3, 0.5])).forward
    case("a balancing loss", balanced)
    engine = ls.Reweighter()
    engine.update(network(), loader(X, Y), TARGET, loader(*TRAIN))
    results["a plain loop"] = [engine.weights]

    model = Classifier()
    model.model = nn.Sequential(nn.BatchNorm1d(4), model.model)
    run, callback = case("trained", model, correct=True)
    predicted = torch.cat(run.predict(model, loader(TARGET)))
    logits = model.eval()(TARGET[run.global_rank :: run.world_size])
    gap = (predicted - callback.correct(logits)).abs().max()
    results["trained"] += [parameters(model), gap]

    model, val = Classifier(lr=0), loader(*camera.VAL, batch_size=200)
    model.model, target = copy.deepcopy(camera.trained()), loader(camera.CHANGED, batch_size=200)
    run, callback = case("aligned", model, val=val, fit=False, target=target)
    accuracy = camera.accuracy(callback.export(model)(camera.CHANGED))
    results["aligned"] += [torch.cat([*callback.reweighter.maps.buffers()]), accuracy]
    return run.global_rank, results


if __name__ == "__main__":
    rank, results = run_cases(strategy="ddp", devices=int(sys.argv[1]))
    torch.save(results, Path(sys.argv[2], f"{rank}.pt"))
