"""A few random target labels settle the mix under any shift."""

import re

import pytest
import torch
from scipy.optimize import minimize

import labelshift_torch as ls
from labelshift_torch.alignment.target_labels import SCALE_ERROR, _fitted

from .world import SKEWED, accuracy, changed, mix_error, rows

VAL = rows(1000, (0.5, 0.5), separation=1.5)


def first(labels, count):
    return labels.where(torch.arange(len(labels)) < count, -1)


def relabelled(seed, share):
    """The outputs stay as they were, but some of class 0 now counts as class 1."""
    logits, labels = rows(1000, (0.5, 0.5), seed, 1.5)
    flipped = torch.rand(1000, generator=torch.Generator().manual_seed(seed + 999)) < share
    return logits, labels.maximum(flipped.long())


@pytest.mark.parametrize("share", [0.15, 0.6])
def test_intervals_hold_under_a_shift_that_the_outputs_cannot_show(share):
    covered = 0
    for seed in range(1, 21):
        logits, labels = relabelled(seed, share)
        low, high = ls.estimate(*VAL, logits, target_labels=first(labels, 100)).interval()
        covered += bool(low[1] < (1 + share) / 2 < high[1])
    assert covered >= 15


def test_the_correction_and_the_verdict_follow_the_labels():
    logits, labels = relabelled(1, 0.7)
    found = ls.estimate(*VAL, logits, target_labels=first(labels, 200))
    assert found.verdict == "unexplained" and "give another mix" in " ".join(str(found).split())
    assert accuracy(found.correct(logits), labels) > accuracy(logits, labels) + 0.15


def test_label_shift_still_beats_counting_the_labels():
    val, ours, counted = rows(2000), 0, 0
    for seed in range(1, 6):
        logits, labels = rows(2000, SKEWED, seed)
        found = ls.estimate(*val, logits, target_labels=first(labels, 100))
        ours += mix_error(found.target_prior, labels)
        counted += mix_error(labels[:100].bincount(minlength=5) / 100, labels)
    assert ours < counted / 3


def test_merged_and_saved_statistics_keep_the_labelled_rows():
    logits, labels = relabelled(1, 0.6)
    whole, (one, other) = first(labels, 100), (ls.ShiftStatistics(2, "auto") for _ in range(2))
    one.update_source(*VAL)
    one.update_target(logits[::2], labels=whole[::2])
    other.update_target(logits[1::2], labels=whole[1::2])
    merged = ls.ShiftStatistics.from_state_dict(one.merge(other).state_dict()).estimate()
    expected = ls.estimate(*VAL, logits, target_labels=whole).target_prior
    torch.testing.assert_close(merged.target_prior, expected, atol=1e-3, rtol=0)


def test_as_many_labels_as_the_report_asks_for_about_halve_the_interval():
    val, (clean, labels) = rows(300, (0.5, 0.5), 0, 1.0), rows(20_000, (0.7, 0.3), 1, 1.0)
    before = ls.estimate(*val, changed(clean))
    count = int(
        re.search(r"about ([\d,]+) random", " ".join(str(before).split()))[1].replace(",", "")
    )
    after = ls.estimate(*val, changed(clean), target_labels=first(labels, count))
    widths = [float((high - low)[0]) for low, high in (before.interval(), after.interval())]
    assert widths[1] / widths[0] == pytest.approx(0.5, abs=0.15)


def test_the_recalibration_is_scipys_optimum():
    logits, labels = rows(60, SKEWED, separation=1.5)
    logits = changed(logits)

    def loss(parameters):
        scale, bias = parameters[0], torch.tensor(parameters[1:])
        fit = torch.nn.functional.cross_entropy(
            logits * (1 + scale) + bias, labels, reduction="sum"
        )
        return float(fit + (scale / SCALE_ERROR) ** 2 / 2 + bias @ bias)

    assert loss(_fitted(logits, labels, 1.0, 1.0)[0].numpy()) < minimize(loss, [0.0] * 6).fun + 0.01


def test_far_fewer_labels_than_classes_add_no_noise():
    even = (1 / 400,) * 400
    val, (logits, labels) = rows(600, even, 0, 3.0), rows(1000, even, 1, 3.0)
    without, helped = (
        ls.estimate(*val, logits, target_labels=given) for given in (None, first(labels, 20))
    )
    assert (helped.safe_weights / without.safe_weights).log().abs().max() < 0.7
