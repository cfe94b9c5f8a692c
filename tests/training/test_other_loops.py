"""A plain loop, Fabric and Accelerate reach the Lightning callback's weights and parameters."""

import io

import lightning as L
import pytest
import torch
from timm.loss import LabelSmoothingCrossEntropy
from torch.nn import functional as F

import labelshift_torch as ls

from .helpers import (
    TARGET,
    VAL,
    assert_close,
    expected_prior,
    fit,
    loader,
    network,
    new_callback,
    parameters,
    rows,
)
from .test_losses import WithLoss

TRAIN, LOSS = rows(192, (0.2, 0.3, 0.5), 1), LabelSmoothingCrossEntropy(0.1)


def plain(model, optimizer, *loaders):
    return model, optimizer, *loaders, torch.Tensor.backward


def fabric(model, optimizer, *loaders):
    run = L.Fabric(accelerator="cpu")
    return *run.setup(model, optimizer), *run.setup_dataloaders(*loaders), run.backward


def accelerate(*parts):
    run = pytest.importorskip("accelerate").Accelerator(cpu=True)
    return *run.prepare(*parts), run.backward


def trained(prepare, **settings):
    model = network()
    parts = (
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        loader(*TRAIN),
        loader(*VAL),
        loader(TARGET[0]),
    )
    model, optimizer, train, val, target, backward = prepare(*parts)
    reweighter = ls.Reweighter(**settings)
    for _ in range(3):
        reweighter.update(model, val, target, train)
        for x, y in train:
            optimizer.zero_grad()
            backward(LOSS(reweighter.weigh(model(x), y), y))
            optimizer.step()
    return model, reweighter


@pytest.mark.parametrize(
    ("prepare", "reweight"), [(plain, True), (plain, "logits"), (fabric, True), (accelerate, True)]
)
def test_each_loop_trains_as_the_callback_does(prepare, reweight):
    module, callback = WithLoss(LOSS), new_callback(reweight=reweight)
    fit(module, callback, train=loader(*TRAIN), max_epochs=3)
    model, reweighter = trained(prepare, reweight=reweight)
    assert_close(reweighter.history, callback.history[:3])
    assert_close(parameters(model), parameters(module))


def test_rows_by_hand_and_the_training_mix_from_the_labels_weighed():
    model, reweighter = network(), ls.Reweighter(shrink=False)
    for _ in range(2):
        reweighter.update_source(model(VAL[0]), VAL[1])
        reweighter.update_target(model(TARGET[0]))
        reweighter.compute()
        logits = model(TRAIN[0]).detach().requires_grad_()
        F.cross_entropy(reweighter.weigh(logits, TRAIN[1]), TRAIN[1], reduction="sum").backward()
    weights = expected_prior() / (TRAIN[1].bincount() / 192)
    assert_close(reweighter.weights, weights)
    assert_close(logits.grad, weights[TRAIN[1], None] * (logits.softmax(1) - F.one_hot(TRAIN[1])))


def test_the_state_round_trips_and_mistakes_are_named():
    (model, reweighter), again, file = trained(plain), ls.Reweighter(), io.BytesIO()
    with pytest.raises(RuntimeError, match="no estimate yet"):
        again.weigh(model(VAL[0]), VAL[1])
    torch.save(reweighter.state_dict(), file)
    again.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(again.correct(model(TARGET[0])), reweighter.correct(model(TARGET[0])))
    for engine in (reweighter, again):
        engine.update(model, loader(*VAL), TARGET[0], loader(*TRAIN))
    assert_close(again.history, reweighter.history)
    with pytest.raises(ValueError, match="3 scores for each label"):
        again.weigh(model(VAL[0]), VAL[1][:5])
