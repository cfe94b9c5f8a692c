"""Losses that are not torch's own: weighted at the logits, in every step, and nothing else is."""

import threading

import lightning as L
import pytest
import torch
from timm.data import Mixup
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.ops import sigmoid_focal_loss

import labelshift_torch as ls

from .helpers import (
    SHIFTED,
    TRAIN,
    Classifier,
    Recorder,
    assert_close,
    fit,
    loader,
    network,
    new_callback,
    parameters,
    rows,
)
from .test_losses import (
    COSTS,
    Manual,
    WithLoss,
    assert_trains_as_by_hand,
    handwritten,
    per_row,
    plain_by_hand,
)


def one_hot(y):
    return F.one_hot(y, 3).float()


def masked_in_place(z, y):
    z[:, 2] -= 1
    return handwritten(z.masked_fill_(z < -2, -2), y).mean()


def smoothed_nll(z, y):
    log_probs = z.log_softmax(1)
    return 0.9 * F.nll_loss(log_probs, y) - 0.1 * log_probs.mean()


SUMS_OVER_ROWS = {
    "handwritten": lambda z, y: handwritten(z, y).mean(),
    "timm smoothing": LabelSmoothingCrossEntropy(0.1),
    "timm soft": lambda z, y: SoftTargetCrossEntropy()(z, one_hot(y)),
    "timm binary": BinaryCrossEntropy(0.1),
    "torchvision focal": lambda z, y: sigmoid_focal_loss(z, one_hot(y), reduction="mean"),
    "focal on torch's loss": lambda z, y: (
        (1 - z.softmax(1)[torch.arange(len(y)), y]) ** 2 * per_row(z, y)
    ).mean(),
    "margin": F.multi_margin_loss,
    "torch's loss only logged": lambda z, y: (F.cross_entropy(z, y), handwritten(z, y).mean())[1],
    "torch's loss and a penalty": lambda z, y: F.cross_entropy(z, y) + 0.1 * z.square().mean(),
    "shared log-probabilities": smoothed_nll,
    "masked in place": masked_in_place,
    "checkpointed": lambda z, y: checkpoint(handwritten, z, y, use_reentrant=True).mean(),
    "labels through NumPy": lambda z, y: handwritten(z, torch.from_numpy(y.numpy())).mean(),
}


def row_by_row(loss):
    def by_hand(z, y, w):
        return sum(w[c] * loss(z[i : i + 1].clone(), y[i : i + 1]) for i, c in enumerate(y)) / len(
            y
        )

    return by_hand


SMALL = {"train": loader(TRAIN[0][:48], TRAIN[1][:48], batch_size=16), "max_epochs": 1}
EVEN = {"train_prior": [1, 1, 1]}


@pytest.mark.parametrize("name", SUMS_OVER_ROWS)
def test_each_sum_over_rows_trains_as_by_hand(name):
    loss = SUMS_OVER_ROWS[name]
    assert_trains_as_by_hand(WithLoss, loss, row_by_row(loss), EVEN, **SMALL)


@pytest.mark.parametrize(
    ("make", "options", "tolerance"),
    [
        (Manual, {}, 1e-5),
        (WithLoss, {"accumulate_grad_batches": 3}, 1e-5),
        (WithLoss, {"precision": "bf16-mixed"}, 5e-3),
    ],
)
def test_a_loss_that_is_partly_torchs_under_trainer_settings(make, options, tolerance):
    by_hand = row_by_row(smoothed_nll)
    assert_trains_as_by_hand(make, smoothed_nll, by_hand, EVEN, tolerance, **SMALL, **options)


def test_fixed_weights_reach_a_handwritten_loss():
    ours, twin = (
        WithLoss(SUMS_OVER_ROWS["handwritten"]),
        WithLoss(lambda z, y: plain_by_hand(z, y, COSTS)),
    )
    fit(ours, ls.FixedWeights(COSTS))
    fit(twin)
    assert_close(parameters(ours), parameters(twin))


class Stepping(Classifier):
    """Trains by `step(module, x, y, batch_idx, weights)`, where `weights` serve the twin."""

    def __init__(self, step, weights=None):
        super().__init__()
        self.other, self.temperature = network(), nn.Parameter(torch.ones(()))
        self.step, self.recorded = step, weights

    def training_step(self, batch, batch_idx):
        weights = torch.ones(3) if self.recorded is None else next(self.recorded).float()
        return self.step(self, *batch, batch_idx, weights)


def exempt(loss):
    with ls.unweighted():
        return loss()


def groups(y):
    return torch.arange(len(y)) % 3


def by_helper(losses, y, w):
    return ls.weighted_loss(w[y] * losses, y)


def plain(z, y, w):
    """torch's own loss under the callback, whose steps get weights of 1."""
    return F.cross_entropy(z, y) if w.eq(1).all() else plain_by_hand(z, y, w)


def penalty(z, y, w, over_classes=torch.logsumexp):
    return 0.1 * (w[y] * over_classes(z, 1)).mean()


STEPS = {
    "a side loss in every second step": lambda m, x, y, i, w: (
        plain_by_hand(m(x), y, w) + (F.cross_entropy(m.other(x), groups(y)) if i % 2 else 0)
    ),
    "a side loss on the same logits": lambda m, x, y, i, w: (
        plain_by_hand(z := m(x), y, w) + (F.nll_loss(z.log_softmax(1), groups(y)) if i % 2 else 0)
    ),
    "an exempt term on the same logits": lambda m, x, y, i, w: (
        plain_by_hand(z := m(x), y, w) + exempt(lambda: handwritten(z, (y + 1) % 3).mean())
    ),
    "only exempt losses in some steps": lambda m, x, y, i, w: (
        exempt(lambda: m(x).square().mean()) if i % 2 else plain_by_hand(m(x), y, w)
    ),
    "the helper beside other losses": lambda m, x, y, i, w: (
        by_helper(per_row(z := m(x), y), y, w)
        + (w[y] * per_row(m.other(x), y)).mean()
        + plain_by_hand(z, y, w)
    ),
    "an auxiliary head": lambda m, x, y, i, w: (
        plain_by_hand(m(x), y, w) + 0.3 * plain_by_hand(m.other(x), y, w)
    ),
    "unlabelled rows": lambda m, x, y, i, w: (
        plain_by_hand(m(x), y, w) + m(x.flip(0) + 1).square().mean()
    ),
    "a learnt temperature": lambda m, x, y, i, w: (w[y] * per_row(m(x) / m.temperature, y)).mean(),
    "a learnt temperature and bias before a handwritten loss": lambda m, x, y, i, w: plain_by_hand(
        m.temperature.exp() * m(x).double() + m.other.bias, y, w
    ),
    "a learnt temperature in one of two terms": lambda m, x, y, i, w: (
        plain_by_hand((z := m(x)) / m.temperature, y, w) + penalty(z, y, w)
    ),
    "a plain loss, and a penalty in some steps": lambda m, x, y, i, w: (
        plain(z := m(x.view(len(x), -1)), y, w) + (penalty(z, y, w) if i % 2 else 0)
    ),
    "a penalty added to a plain loss in place": lambda m, x, y, i, w: plain(z := m(x), y, w).add_(
        penalty(z, y, w)
    ),
    "a penalty before the logits change in place": lambda m, x, y, i, w: (
        penalty(z := m(x), y, w, torch.sum) + plain(z.mul_(2), y, w)
    ),
    "two plain losses": lambda m, x, y, i, w: plain(m(x), y, w) + plain(m.other(x), y, w),
    "a plain loss and an exempt one": lambda m, x, y, i, w: (
        plain(z := m(x), y, w) + exempt(lambda: F.cross_entropy(z, y))
    ),
    "two views": lambda m, x, y, i, w: plain_by_hand(
        m(torch.cat([x, x + 0.1])), torch.cat([y, y]), w
    ),
    "rows chosen before": lambda m, x, y, i, w: plain_by_hand(m(x[::2]), y[::2], w),
    "rows chosen after": lambda m, x, y, i, w: plain_by_hand(
        m(x)[x[:, 3] > -1], y[x[:, 3] > -1], w
    ),
    "a head on another head's logits": lambda m, x, y, i, w: (
        plain_by_hand(z := m(x), y, w) + plain_by_hand(m.other(F.pad(z, (0, 1))), y, w)
    ),
    "a functional head": lambda m, x, y, i, w: plain_by_hand(F.linear(x, m.model.weight), y, w),
    "a checkpointed network": lambda m, x, y, i, w: plain_by_hand(
        checkpoint(m.model, x.requires_grad_(), use_reentrant=bool(i % 2)), y, w
    ),
}


@pytest.mark.filterwarnings("ignore:.*not on the batch's labels")
@pytest.mark.parametrize("name", STEPS)
def test_every_step_is_right(name):
    model, callback = Stepping(STEPS[name]), new_callback(**EVEN)
    recorder = Recorder(callback)
    fit(model, callback, recorder)
    twin = Stepping(STEPS[name], iter(recorder.weights))
    fit(twin)
    assert recorder.weights[0][0] > 1.5
    assert_close(parameters(model), parameters(twin))


@pytest.mark.parametrize("with_exempt_term", [False, True])
def test_a_step_with_nothing_to_weight_stops_before_the_optimizer(with_exempt_term):
    def step(m, x, y, i, w):
        side = exempt(lambda: m.other(x).mean()) if with_exempt_term else 0
        return side + (m.model.weight.square().sum() if i == 2 else F.cross_entropy(m(x), y))

    model = Stepping(step)
    with pytest.raises(RuntimeError, match=r"No loss was reweighted.*weighted_loss"):
        fit(model, new_callback())
    assert model.global_step == 2


def test_an_exempt_term_does_not_excuse_a_plain_loops_loss():
    z = network()(TRAIN[0])
    with pytest.raises(RuntimeError, match="No loss was reweighted"), ls.reweighted(COSTS):
        exempt(lambda: F.cross_entropy(z, TRAIN[1])) + handwritten(z, TRAIN[1]).mean()
    for reentrant in (True, False):
        with pytest.raises(RuntimeError, match="checkpoint"), ls.reweighted(COSTS):
            checkpoint(F.cross_entropy, z, TRAIN[1], use_reentrant=reentrant)


def test_other_threads_are_left_alone():
    seen, (x, y) = [], TRAIN

    def step(m, *batch):
        thread = threading.Thread(
            target=lambda: seen.append(F.cross_entropy(m(x), y) - handwritten(m(x), y).mean())
        )
        thread.start(), thread.join()
        return F.cross_entropy(m(batch[0]), batch[1])

    fit(Stepping(step), new_callback())
    assert_close(torch.stack(seen), torch.zeros(6))


def test_someone_elses_wrapper_runs_once_and_stays(monkeypatch):
    original, calls = F.cross_entropy, []

    def doubled(z, *args, **kwargs):
        calls.append(z.requires_grad)
        return 2 * original(z, *args, **kwargs)

    monkeypatch.setattr(F, "cross_entropy", doubled)
    assert_trains_as_by_hand(
        WithLoss, nn.CrossEntropyLoss(), lambda z, y, w: 2 * plain_by_hand(z, y, w)
    )
    assert sum(calls) == 6
    assert F.cross_entropy is doubled


def paired(m, x, y, i, w):
    order, share = torch.randperm(len(y)), float(torch.rand(()))
    z, loss = m(share * x + (1 - share) * x[order]), LabelSmoothingCrossEntropy(0.05)
    return share * loss(z, y) + (1 - share) * loss(z, y[order])


def timm_mixup(m, x, y, i, w):
    x, soft = Mixup(mixup_alpha=1.0, num_classes=3)(x.clone(), y)
    return SoftTargetCrossEntropy()(m(x), soft)


@pytest.mark.parametrize("step", [paired, timm_mixup])
def test_under_mixup_the_logits_learn_log_beta(step):
    biases = []
    for callbacks in ([], [new_callback(every=None)]):
        L.seed_everything(0, verbose=False)
        model = Stepping(step)
        model.lr = 0.5
        fit(model, *callbacks, train=loader(*rows(600, seed=1), batch_size=20), max_epochs=2)
        biases.append(model(TRAIN[0]).mean(0))
    gap = (biases[1] - biases[0]) - callbacks[0].weights.log()
    assert_close(gap, gap.mean().expand(3), 0.1)


@pytest.mark.parametrize("step", [paired, timm_mixup])
def test_mixup_is_adjusted_from_the_first_step(step):
    def adjusted(m, x, y, i, w):
        return step(lambda x: m(x) - w.log(), x, y, i, w)

    callback = new_callback(**EVEN)
    recorder, model = Recorder(callback), Stepping(step)
    L.seed_everything(0, verbose=False)
    fit(model, callback, recorder, **SMALL, accumulate_grad_batches=2)
    twin = Stepping(adjusted, iter(recorder.weights))
    L.seed_everything(0, verbose=False)
    fit(twin, **SMALL, accumulate_grad_batches=2)
    assert_close(parameters(model), parameters(twin))


def test_dice_gains_target_accuracy():
    def dice(z, y):
        probs, truth = z.softmax(1), one_hot(y)
        return 1 - (2 * (probs * truth).sum(0) / (probs + truth).sum(0)).mean()

    (x, y), scores = rows(4000, SHIFTED, 3, spread=1), []
    data = {
        "train": loader(*rows(1200, seed=1, spread=1)),
        "val": loader(*rows(1500, seed=2, spread=1), batch_size=500),
    }
    for callbacks in ([], [new_callback(target=[x])]):
        model = WithLoss(dice)
        model.lr = 1
        fit(model, *callbacks, **data, max_epochs=3)
        scores.append((model(x).argmax(1) == y).float().mean())
    assert scores[1] > scores[0] + 0.08
