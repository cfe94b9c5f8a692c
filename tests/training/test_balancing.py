"""β is relative to what the loss really does: balancing counts once, and costs stay."""

import pytest
import torch
from timm.loss import LabelSmoothingCrossEntropy
from torch.nn import functional as F

from .helpers import UNIFORM, assert_close, fit, loader, new_callback, rows
from .test_losses import Binary, WithLoss, focal, handwritten, per_row

TAIL = torch.tensor([0.08, 0.17, 0.75])
RARE = torch.tensor([0.9, 0.1])


def mixup(z, y):
    return 0.6 * F.cross_entropy(z, y, 1 / TAIL) + 0.4 * F.cross_entropy(z, y.flip(0), 1 / TAIL)


def dice(z, y):
    probs, truth = z.softmax(1), F.one_hot(y, 3)
    return 1 - ((probs * truth).sum(0) / (probs + truth).sum(0)).mean()


LOSSES = {
    "class weights": (lambda z, y: F.cross_entropy(z, y, 1 / TAIL), UNIFORM),
    "rows scaled by hand": (lambda z, y: (handwritten(z, y) / TAIL[y]).mean(), UNIFORM),
    "balanced softmax": (lambda z, y: F.cross_entropy(z + TAIL.log(), y), UNIFORM),
    "focal with class weights": (lambda z, y: (focal(per_row(z, y)) / TAIL[y]).mean(), UNIFORM),
    "class weights under mixup": (mixup, UNIFORM),
    "square roots": (
        lambda z, y: F.cross_entropy(z, y, TAIL**-0.5),
        TAIL.sqrt() / TAIL.sqrt().sum(),
    ),
    "plain": (F.cross_entropy, TAIL),
    "smoothing": (LabelSmoothingCrossEntropy(0.2), TAIL),
    "focal": (lambda z, y: focal(per_row(z, y)).mean(), TAIL),
    "a cost of one class": (lambda z, y: F.cross_entropy(z, y, torch.tensor([1.0, 5, 1])), TAIL),
    "costs of the common class": (lambda z, y: F.cross_entropy(z, y, TAIL), TAIL),
    "dice": (dice, TAIL),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_mix_that_beta_is_relative_to(name):
    (loss, mix), callback = LOSSES[name], new_callback()
    fit(WithLoss(loss), callback, train=loader(*rows(300, TAIL.tolist(), 1)), max_epochs=1)
    assert_close(callback.estimate.source_prior, mix, 1e-3)
    assert ("already balances" in callback.report()) == (mix is not TAIL)


@pytest.mark.parametrize(("positive", "mix"), [(9.0, [0.5, 0.5]), (1.5, RARE)])
def test_pos_weight(positive, mix):
    def loss(z, y):
        return F.binary_cross_entropy_with_logits(
            z[:, 0], y.float(), pos_weight=torch.tensor(positive)
        )

    callback = new_callback(target=rows(400, (0.5, 0.5), 3)[0])
    train, val = (
        loader(*rows(200, RARE.tolist(), 1), batch_size=8),
        loader(*rows(200, (0.5, 0.5), 2)),
    )
    fit(Binary(loss), callback, train=train, val=val, max_epochs=1)
    assert_close(callback.estimate.source_prior, mix, 1e-3)


def test_balancing_that_begins_in_a_later_epoch():
    model = WithLoss(lambda z, y: F.cross_entropy(z, y, 1 / TAIL if model.current_epoch else None))
    fit(model, callback := new_callback(), train=loader(*rows(300, TAIL.tolist(), 1)))
    assert callback.history[1, 0] > 7
    assert callback.weights[0] < 2.5
