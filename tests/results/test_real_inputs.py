"""Inputs as users really have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import labelshift_torch as ls

from ..synthetic import distance, shifted


def test_pandas_objects_are_matched_by_their_labels():
    val, labels, target, _ = shifted()
    expected = ls.estimate(val, labels, target, train_prior=[1, 2, 3]).weights
    frames = [pd.DataFrame(z, columns=list("abc")).convert_dtypes() for z in (val, target)]
    counts = pd.Series([0, 1, 1, 2, 2, 2]).value_counts()
    found = ls.estimate(frames[0], pd.Series(labels), frames[1][list("cab")], train_prior=counts)
    torch.testing.assert_close(found.weights, expected)
    assert ls.detect_shift(frames[0], labels, frames[0][list("cab")]).p_value > 0.5
    with pytest.raises(ValueError, match="order of the score columns"):
        ls.estimate(val, labels, target, train_prior=pd.Series(list("abbccc")).value_counts())


@pytest.mark.parametrize(("classes", "decimals"), [(3, 1), (100, 2)])
def test_rounded_probabilities_are_probabilities(classes, decimals):
    problem = shifted(np.random.default_rng(0).dirichlet([1] * classes), 6000, separation=3)
    val, target = (softmax(z, 1).round(decimals) for z in (problem.val, problem.target))
    found = ls.estimate(val, problem.labels, target, inputs="probabilities")
    clean = ls.estimate(*problem.arrays)
    assert distance(found.target_prior, clean.target_prior) < 0.02
    with pytest.raises(ValueError, match="inputs="):
        ls.estimate(val, problem.labels, target)


@pytest.mark.parametrize("decimals", [3, 6])
def test_rounding_one_side_is_not_a_change_of_the_inputs(decimals):
    val, labels, target, _ = shifted([0.55] + [0.05] * 9, separation=4)
    rounded, exact = softmax(val, 1).round(decimals), softmax(target, 1)
    assert ls.check_label_shift(rounded, labels, exact, inputs="probabilities").p_value > 0.01


def test_labels_that_the_scores_know_nothing_of_give_no_extreme_weights():
    worse = 0
    for seed in range(20):
        val, labels, target, _ = shifted([0.75, 0.15, 0.1], 600, seed=seed)
        found = ls.estimate(val, np.random.default_rng(seed).permutation(labels), target, "bbse")
        worse += (found.safe_weights - 1).abs().max() > 0.5
    assert worse <= 2


def test_labels_in_another_order_than_the_columns_are_pointed_out():
    val, labels, target, _ = shifted()
    assert "worse than chance" in str(ls.estimate(val, (labels + 1) % 3, target))
    assert "worse than chance" not in str(ls.estimate(val, labels, target))


def test_the_tracker_keeps_predicting_a_class_without_validation_rows():
    val, labels, target, truth = shifted([1 / 3] * 3, separation=3)
    tracker = ls.PriorTracker(val[labels < 2], labels[labels < 2])
    assert (tracker.correct(target).argmax(1).numpy()[truth == 2] == 2).mean() > 0.9


def test_the_tracker_does_not_read_one_binary_row_as_two():
    val, labels, target, _ = shifted([0.8, 0.2])
    with pytest.raises(ValueError, match="ambiguous"):
        ls.PriorTracker(val, labels).update(target[0])
