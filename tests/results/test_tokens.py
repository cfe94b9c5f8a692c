"""Scores of tokens and pixels."""

import numpy as np
import pytest
import torch

import labelshift_torch as ls

from ..synthetic import gaussian_logits, shifted


@pytest.mark.parametrize("method", ["bbse", "mlls"])
def test_padding_is_left_out(method):
    val, labels, target, _ = shifted()
    real = np.random.default_rng(0).random(1500) < 0.7
    flat = ls.estimate(val[real], labels[real], target[real], method)
    padded = np.where(real, labels, -100).reshape(50, 5, 6)
    val, tokens = (
        np.where(real[:, None], val, np.nan).reshape(50, 5, 6, 3),
        target.reshape(50, 30, 3),
    )
    mask = real.reshape(50, 30)
    for found in (
        ls.estimate(val, padded, tokens, method, target_mask=mask.astype(int)),
        ls.estimate(val, padded, np.where(mask[..., None], tokens, -100), method),
    ):
        assert (found.num_source, found.num_target) == (real.sum(), real.sum())
        torch.testing.assert_close(found.weights, flat.weights, atol=1e-4, rtol=0)
        assert len(found.evidence.target) == real.sum()
        torch.testing.assert_close(found.correct(tokens), found.correct(target).view(50, 30, 3))
    assert ls.correct(tokens, [1, 1, 1], [1, 2, 3]).shape == (50, 30, 3)


def design_effects(scores, labels, device="cpu"):
    halves = []
    for rows in (slice(100), slice(100, None)):
        halves.append(ls.ShiftStatistics(3))
        batch = torch.tensor(scores[rows], device=device)
        halves[-1].update_source(batch, labels[rows])
        halves[-1].update_target(batch)
    merged = halves[0].merge(ls.ShiftStatistics.from_state_dict(halves[1].state_dict()))
    return merged.evidence().design_effects


@pytest.mark.parametrize("repeats", [1, 4, 12])
def test_the_design_effect_counts_repeated_rows_once(repeats, device):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1200 * 12 // repeats)
    scores = gaussian_logits(rng, labels, 3).repeat(repeats, 0).reshape(1200, 12, 3)
    found = design_effects(scores, labels.repeat(repeats).reshape(1200, 12), device)
    assert found == pytest.approx((repeats, repeats), rel=0.1)


def test_errors_that_an_example_shares_count_though_its_labels_are_balanced():
    rng, labels = np.random.default_rng(0), np.tile(np.arange(3), (300, 4))
    scores = 4 * np.eye(3)[labels] + rng.standard_normal((300, 1, 3))
    assert design_effects(scores, labels) == pytest.approx((4, 1), abs=0.3)
