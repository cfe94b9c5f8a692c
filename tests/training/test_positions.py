"""Tokens and pixels: padding, ignored labels, and positions that move together."""

import pytest
import torch
from torch.nn import functional as F

import labelshift_torch as ls

from .helpers import (
    SHIFTED,
    TARGET,
    UNIFORM,
    VAL,
    Classifier,
    assert_close,
    by_numpy,
    expected_prior,
    fit,
    loader,
    network,
    new_callback,
    rows,
    validated,
)


class PerPosition(Classifier):
    """Tokens [n, T, F] to logits [n, T, K], or pixels [n, F, H, W] to [n, K, H, W]."""

    def forward(self, x):
        return self.model(x) if x.ndim == 3 else self.model(x.movedim(1, -1)).movedim(-1, 1)

    def loss(self, logits, y):
        if logits.ndim == 3:
            return F.cross_entropy(logits.reshape(-1, 3), y.reshape(-1))
        return F.cross_entropy(logits, y, ignore_index=255)


@pytest.mark.parametrize("positions", [(3,), (5,), (3, 3), (1, 5)])
def test_tokens_and_pixels(positions):
    def shaped(x, y):
        x, y = x.reshape(-1, *positions, 4), y.reshape(-1, *positions)
        return (x.movedim(-1, 1) if len(positions) == 2 else x), y

    val, target = rows(450, seed=4), rows(450, SHIFTED, 5)
    model, callback = PerPosition(lr=0), new_callback(target=shaped(*target)[0], correct=True)
    run = fit(model, callback, train=loader(*shaped(*val)), val=loader(*shaped(*val)))
    expected = by_numpy(network()(val[0]), val[1], network()(target[0]))
    assert_close(callback.estimate.weights, 3 * expected)
    corrected = torch.cat(run.predict(model, loader(*shaped(*target))))
    corrected = corrected.movedim(1, -1) if len(positions) == 2 else corrected
    assert_close(corrected.reshape(-1, 3), callback.correct(network()(target[0])), 1e-4)


def padded(x, y, length):
    x, y = x.reshape(-1, 5, 4), y.reshape(-1, 5)
    return F.pad(x, (0, 0, 0, length - 5)), F.pad(y, (0, length - 5), value=-100)


def test_padding_is_left_out_of_the_target_without_its_labels():
    callback = validated(PerPosition(), loader(*padded(*VAL, 7)), target=padded(*TARGET, 9)[0])
    assert (callback.estimate.num_source, callback.estimate.num_target) == (300, 400)
    assert_close(callback.estimate.target_prior, expected_prior())


def test_padding_that_cannot_be_seen_asks_for_mask_fn():
    (x, y), target = padded(*VAL, 7), padded(*TARGET, 7)[0]
    noise = torch.arange(7.0)[:, None] * (torch.arange(7) >= 5)[:, None]
    val, target = loader(x + noise, y), target + noise
    with pytest.warns(UserWarning, match="mask_fn"):
        validated(PerPosition(), val, target=target)
    callback = validated(PerPosition(), val, target=target, mask_fn=lambda b: b[0].std(-1) > 0)
    assert_close(callback.estimate.target_prior, expected_prior())


def test_ignored_validation_rows_do_not_count():
    y = VAL[1].where(torch.arange(300) >= 60, -100)
    found = validated(Classifier(), loader(VAL[0], y)).estimate
    logits = network()(VAL[0][60:])
    assert_close(found.target_prior, by_numpy(logits, VAL[1][60:], network()(TARGET[0])))


def test_pixels_that_move_together_count_as_one_row():
    def images(x, y):
        pixels = x[:, :, None, None] + 0.01 * torch.arange(100.0).reshape(10, 10)
        return pixels, y[:, None, None].expand(-1, 10, 10)

    val, target = images(*rows(45, seed=1)), images(*rows(45, SHIFTED, 2))[0]
    callback = validated(PerPosition(), loader(*val), target=target)
    assert not callback.estimate.label_shift_test.rejects
    assert callback.weights[0] > 1.5
    low, high = callback.estimate.interval()
    assert (high - low).min() > 0.15  # as of 45 rows, and not of 4,500


@pytest.mark.filterwarnings("ignore:labelshift_torch. the target is not")
@pytest.mark.parametrize("window", [3, 5])
def test_regions_smaller_than_the_receptive_field(window):
    def images(prior, seed):
        x, y = rows(100 * 36, prior, seed, spread=3)
        x, y = x[:, :3].view(100, 6, 6, 3).movedim(-1, 1), y.view(100, 6, 6)
        return [part.repeat_interleave(2, -1).repeat_interleave(2, -2) for part in (x, y)]

    model, val = torch.nn.AvgPool2d(window, 1, window // 2), images(UNIFORM, 1)
    x, y = images((0.5, 0.3, 0.2), 2)
    val_rows, target_rows = (model(part).movedim(1, -1).flatten(0, 2) for part in (val[0], x))
    by_pixel = by_numpy(val_rows, val[1].flatten(), target_rows)
    assert by_pixel[0] > 0.56
    assert_close(ls.Reweighter().update(model, [val], x).target_prior, [0.5, 0.3, 0.2], 0.025)
    adapted = ls.adapt(model, [val], x)
    before, after = ((scores.argmax(1) == y).float().mean() for scores in (model(x), adapted(x)))
    assert after > before - 0.007  # it loses over 0.014 if it corrects for the whole shift
