"""Training through the callback equals training a module that weights its loss by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import labelshift_torch as ls

from .helpers import (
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

COSTS = torch.tensor([0.5, 1.0, 3.0])


def per_row(z, y, **options):
    return F.cross_entropy(z, y, reduction="none", **options)


def some_ignored(y, mark):
    return y.where(torch.arange(len(y)) % 4 > 0, mark)


def mixed(y):
    return 0.7 * F.one_hot(y, 3) + 0.3 * F.one_hot(y.roll(1), 3)


def mixup_by_hand(z, y, w, **options):
    return (
        0.7 * w[y] * per_row(z, y, **options)
        + 0.3 * w[y.roll(1)] * per_row(z, y.roll(1), **options)
    ).mean()


def focal(losses):
    return (1 - (-losses).exp()) ** 2 * losses


def handwritten(z, y):
    return -z.log_softmax(1)[torch.arange(len(y)), y]


def plain_by_hand(z, y, w):
    return (w[y] * handwritten(z, y)).mean()


def ignoring_by_hand(z, y, w):
    kept = some_ignored(y, -1) >= 0
    return plain_by_hand(z[kept], y[kept], w)


LOSSES = {
    "function": (lambda z, y: F.cross_entropy(z, y), plain_by_hand),
    "module": (nn.CrossEntropyLoss(), plain_by_hand),
    "imported name": (cross_entropy, plain_by_hand),
    "keywords": (lambda z, y: F.cross_entropy(input=z, target=y), plain_by_hand),
    "nll": (lambda z, y: nn.NLLLoss()(z.log_softmax(1), y), plain_by_hand),
    "sum": (lambda z, y: F.cross_entropy(z, y, reduction="sum") / len(y), plain_by_hand),
    "deprecated sum": (lambda z, y: F.cross_entropy(z, y, None, False) / len(y), plain_by_hand),
    "unreduced": (lambda z, y: per_row(z, y).mean(), plain_by_hand),
    "one-hot": (lambda z, y: F.cross_entropy(z, F.one_hot(y, 3).float()), plain_by_hand),
    "ignored -100": (lambda z, y: F.cross_entropy(z, some_ignored(y, -100)), ignoring_by_hand),
    "ignored 255": (
        lambda z, y: F.cross_entropy(z, some_ignored(y, 255), ignore_index=255),
        ignoring_by_hand,
    ),
    "own class weights": (
        lambda z, y: F.cross_entropy(z, y, weight=COSTS),
        lambda z, y, w: (w[y] * COSTS[y] * handwritten(z, y)).sum() / COSTS[y].sum(),
    ),
    "smoothing": (
        lambda z, y: F.cross_entropy(z, y, label_smoothing=0.2),
        lambda z, y, w: (w[y] * per_row(z, y, label_smoothing=0.2)).mean(),
    ),
    "mixup as two losses": (
        lambda z, y: 0.7 * F.cross_entropy(z, y) + 0.3 * F.cross_entropy(z, y.roll(1)),
        mixup_by_hand,
    ),
    "mixup as soft labels": (lambda z, y: F.cross_entropy(z, mixed(y)), mixup_by_hand),
    "smoothed mixup": (
        lambda z, y: F.cross_entropy(z, mixed(y), label_smoothing=0.2),
        lambda z, y, w: mixup_by_hand(z, y, w, label_smoothing=0.2),
    ),
    "focal": (
        lambda z, y: focal(per_row(z, y)).mean(),
        lambda z, y, w: (w[y] * focal(per_row(z, y))).mean(),
    ),
    "helper": (lambda z, y: ls.weighted_loss(handwritten(z, y), y), plain_by_hand),
    "helper on torch's loss": (lambda z, y: ls.weighted_loss(per_row(z, y), y), plain_by_hand),
    "checkpointed": (
        lambda z, y: checkpoint(lambda z: F.cross_entropy(z, y), z, use_reentrant=False),
        plain_by_hand,
    ),
    "checkpointed, reentrant": (
        lambda z, y: checkpoint(lambda z: F.cross_entropy(z, y), z, use_reentrant=True),
        plain_by_hand,
    ),
}


class WithLoss(Classifier):
    def __init__(self, loss, outputs=3):
        super().__init__(outputs)
        self.losses = [loss]

    def training_step(self, batch, batch_idx):
        return self.losses[0](self(batch[0]), batch[1])


def assert_trains_as_by_hand(make, loss, by_hand, settings=(), tolerance=1e-5, **options):
    model, callback = make(loss), new_callback(**dict(settings))
    recorder = Recorder(callback)
    fit(model, callback, recorder, **options)
    assert (recorder.weights[0] - 1).abs().max() > 0.3  # already in the first step
    weights = iter(recorder.weights)
    twin = make(lambda z, y: by_hand(z, y, next(weights).to(z.device)))
    fit(twin, **options)
    assert_close(parameters(model), parameters(twin), tolerance)


@pytest.mark.filterwarnings("error:.*(reweighted|unweighted)")
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_trains_as_by_hand(name):
    assert_trains_as_by_hand(WithLoss, *LOSSES[name])


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "64-true"}, 1e-12),
        ({"precision": "bf16-mixed"}, 1e-3),
        ({"precision": "bf16-true"}, 1e-2),
        ({"precision": "16-true"}, 2e-3),
        ({"accumulate_grad_batches": 2}, 1e-5),
        ({"val_check_interval": 1}, 1e-5),
        ({"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}, 1e-5),
    ],
    ids=str,
)
def test_trainer_settings(options, tolerance):
    assert_trains_as_by_hand(WithLoss, *LOSSES["function"], tolerance=tolerance, **options)


class Manual(WithLoss):
    def __init__(self, loss):
        super().__init__(loss)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize("name", ["function", "imported name", "focal"])
def test_manual_optimisation(name):
    assert_trains_as_by_hand(Manual, *LOSSES[name])


def test_logit_adjusted_loss():
    assert_trains_as_by_hand(
        WithLoss,
        LOSSES["nll"][0],
        lambda z, y, w: F.cross_entropy(z - w.log(), y),
        settings={"reweight": "logits"},
    )


class Binary(WithLoss):
    def __init__(self, loss):
        super().__init__(loss, outputs=1)
        self.model.weight.data = torch.tensor([[-1.0, 1.0, 0.0, 0.0]])

    def loss(self, logits, y):
        return F.binary_cross_entropy_with_logits(logits[:, 0], y.float())


def binary_by_hand(z, y, w, positive=1.0):
    z = z[:, 0]
    return (w[y] * torch.where(y == 1, positive * F.softplus(-z), F.softplus(z))).mean()


@pytest.mark.parametrize(
    ("loss", "by_hand", "reweight"),
    [
        (lambda z, y: nn.BCEWithLogitsLoss()(z, y[:, None].float()), binary_by_hand, True),
        (lambda z, y: F.binary_cross_entropy(z[:, 0].sigmoid(), y.float()), binary_by_hand, True),
        (
            lambda z, y: nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))(z[:, 0], y.float()),
            lambda z, y, w: binary_by_hand(z, y, w, positive=2.0),
            True,
        ),
        (
            lambda z, y: F.binary_cross_entropy(z[:, 0].sigmoid(), y.float()),
            lambda z, y, w: binary_by_hand(z - (w[1] / w[0]).log(), y, torch.ones(2)),
            "logits",
        ),
    ],
)
def test_single_logit_losses(loss, by_hand, reweight):
    settings = {"target": loader(rows(400, (0.15, 0.85), 3)[0]), "reweight": reweight}
    train, val = (loader(*rows(200, (0.5, 0.5), seed)) for seed in (1, 2))
    assert_trains_as_by_hand(Binary, loss, by_hand, settings, train=train, val=val)


@pytest.mark.parametrize("weights", [[9.0, 1.0, 1.0], [0.0, 1.0, 1.0]])
def test_a_batch_of_one_row_gets_its_weight(weights):
    seen = []

    class Logging(Classifier):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.append(outputs["loss"])

    x, y = TRAIN[0][:12], TRAIN[1][:12]
    fit(Logging(lr=0), ls.FixedWeights(weights), train=loader(x, y, batch_size=1), max_epochs=1)
    assert_close(torch.stack(seen), torch.tensor(weights)[y] * handwritten(network()(x), y))


def distilled(z):
    return F.cross_entropy(z, (2 * z.detach().roll(1, 1)).softmax(1))


def test_a_distillation_loss_is_left_alone_and_named():
    with pytest.warns(UserWarning, match="not on the batch's labels"):
        assert_trains_as_by_hand(
            WithLoss,
            lambda z, y: distilled(z) + F.cross_entropy(z, y),
            lambda z, y, w: distilled(z) + plain_by_hand(z, y, w),
        )


@pytest.mark.filterwarnings("error:.*(reweighted|unweighted)")
def test_unweighted_exempts_a_loss_quietly():
    def loss(z, y):
        with ls.unweighted():
            other = F.cross_entropy(z, (y + 1) % 3)
        return other + F.cross_entropy(z, y)

    def by_hand(z, y, w):
        return F.cross_entropy(z, (y + 1) % 3) + plain_by_hand(z, y, w)

    assert_trains_as_by_hand(WithLoss, loss, by_hand)


def test_two_tasks_that_cannot_be_told_apart_are_refused():
    model = WithLoss(lambda z, y: F.cross_entropy(z, y) + F.cross_entropy(-z, (y + 1) % 3))
    with pytest.raises(RuntimeError, match="unweighted"):
        fit(model, ls.FixedWeights([1.0, 2.0, 3.0]))


def test_skipped_steps_are_no_fault():
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    model = Skipping()
    fit(model, new_callback())
    assert not torch.equal(parameters(model), parameters(network()))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="newer torch only")
def test_linear_cross_entropy():
    assert_trains_as_by_hand(
        WithLoss, lambda z, y: F.linear_cross_entropy(z, torch.eye(3), y), plain_by_hand
    )


def test_plain_loops():
    z, y = network()(TRAIN[0]), TRAIN[1]
    expected = plain_by_hand(z, y, COSTS)
    with ls.reweighted(COSTS):
        assert_close(cross_entropy(z, y), expected)
    assert_close(ls.weighted_loss(handwritten(z, y), y, COSTS.tolist()), expected)
    assert_close(ls.weighted_loss(handwritten(z, y), F.one_hot(y).float(), COSTS), expected)
    assert_close(ls.weighted_loss(handwritten(z, y), y), F.cross_entropy(z, y))
    ignoring = ls.weighted_loss(handwritten(z, y), some_ignored(y, -100), COSTS)
    assert_close(ignoring, ignoring_by_hand(z, y, COSTS))
    with pytest.raises(RuntimeError, match="weighted_loss"), ls.reweighted(COSTS):
        handwritten(z, y)
    with pytest.raises(ValueError, match="reduction"):
        ls.weighted_loss(F.cross_entropy(z, y), y, COSTS)
    with pytest.raises(ValueError, match="non-negative"):
        ls.FixedWeights([1.0, -1.0])
    with pytest.raises(IndexError):
        ls.weighted_loss(handwritten(z, y), y, [1.0, 2.0])


@pytest.mark.parametrize("soft", [False, True])
def test_per_pixel_losses_in_half_precision_do_not_overflow(soft):
    generator = torch.Generator().manual_seed(0)
    z = torch.randn(2, 3, 200, 200, generator=generator)
    y = torch.randint(3, (2, 200, 200), generator=generator)
    with ls.reweighted(COSTS):
        loss = F.cross_entropy(z.half(), F.one_hot(y).movedim(-1, 1).half() if soft else y)
    assert loss.dtype == torch.float16
    assert_close(loss, (COSTS[y] * per_row(z, y)).mean(), 5e-3)
