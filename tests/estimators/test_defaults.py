"""The defaults give right numbers for the class that moved, and for data as users have it."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import labelshift_torch as ls
from labelshift_torch.calibration import fit

from ..synthetic import METHODS, distance, gaussian_logits, shifted

TAIL = 0.5 ** np.arange(6) / (0.5 ** np.arange(6)).sum()


def trained_on(prior, rng, labels, separation=2.0):
    return gaussian_logits(rng, labels, len(prior), separation) + np.log(prior)


def scores(log_probs, labels):
    """Accuracy and log-loss."""
    log_probs = log_softmax(np.asarray(log_probs), 1)
    return (log_probs.argmax(1) == labels).mean(), -log_probs[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize(
    ("source", "factor"), [([0.004, 0.996], 5), ([0.02, 0.28, 0.3, 0.2, 0.2], 2.5)]
)
def test_the_one_class_that_moved_is_found_and_covered(source, factor):
    mix = source * np.where(np.arange(len(source)) == 0, factor, 1)
    mix, found, covered = mix / mix.sum(), [], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        labels, truth = (rng.choice(len(mix), 3000, p=p) for p in (source, mix))
        result = ls.estimate(
            trained_on(source, rng, labels), labels, trained_on(source, rng, truth)
        )
        low, high = result.interval(0.9)
        found.append((result.target_prior[0] - source[0]) / (mix[0] - source[0]))
        covered.append(low[0] <= mix[0] <= high[0])
    assert np.median(found) > 0.8
    assert np.mean(covered) >= 0.8


@pytest.mark.parametrize("method", ["mlls", "auto", ls.MLLS("vector"), ls.MLLS("temperature")])
def test_calibrated_methods_do_not_depend_on_the_scale_of_the_scores(method):
    val, labels, target, _ = shifted(rows=600, separation=1.5)
    usual = ls.estimate(val, labels, target, method)
    for scale in (1e-3, 0.1, 300):
        found = ls.estimate(scale * val, labels, scale * target, method)
        assert found.converged
        assert distance(found.target_prior, usual.target_prior) < 1e-3
        np.testing.assert_allclose(found.interval()[1], usual.interval()[1], atol=1e-3)
        assert (
            found.correct(scale * target).exp() - usual.correct(target).exp()
        ).abs().mean() < 0.02


@pytest.mark.parametrize("method", METHODS)
def test_faint_scores_show_the_shift_to_every_method(method):
    problem = shifted(rows=3000, distort=lambda z: z / 1000)
    found = ls.estimate(*problem.arrays, method)
    assert distance(found.target_prior, problem.mix) < 0.04
    assert distance(found.safe_weights / 3, problem.mix) < 0.04
    assert found.shift_test.rejects
    assert not found.label_shift_test.rejects


@pytest.mark.parametrize("method", ["mlls", "auto"])
def test_a_calibration_that_stops_short_is_reported(method, monkeypatch):
    problem = shifted(distort=lambda z: z + np.array([4, 0, -4]))
    assert ls.estimate(*problem.arrays, method).converged
    monkeypatch.setattr(fit, "MOST_STEPS", 1)
    assert "Not converged" in ls.estimate(*problem.arrays, method).report()


@pytest.mark.parametrize("method", ["auto", "mlls", "bbse"])
@pytest.mark.parametrize("classes", [2, 10])
def test_correcting_from_five_rows_a_class_costs_nothing(method, classes):
    changes = []
    for seed in range(8):
        problem = shifted([1 / classes] * classes, 5 * classes, 1000, 2.5, seed)
        corrected = ls.estimate(*problem.arrays, method).correct(problem.target)
        after, before = (scores(z, problem.target_labels) for z in (corrected, problem.target))
        changes.append(np.subtract(after, before))
    accuracy, log_loss = np.mean(changes, 0)
    assert accuracy > -0.003
    assert log_loss < 0.01


@pytest.mark.parametrize("method", ["auto", "bbse"])
def test_long_tailed_training_shows_through_balanced_validation(method):
    rng, labels = np.random.default_rng(0), np.arange(1800) % 6
    val, target = (trained_on(TAIL, rng, labels) for _ in range(2))
    found = ls.estimate(val, labels, target, method)
    gain = scores(found.correct(target), labels)[0] - scores(target, labels)[0]
    assert gain > 0.04
    assert found.performance(True).accuracy - found.performance().accuracy == pytest.approx(
        gain, abs=0.02
    )
    assert "Correct the predictions" in " ".join(found.report().split())
    assert "unlikely to help" not in found.report()
    np.testing.assert_allclose(found.weights, 1, atol=0.15)
    np.testing.assert_allclose(found.safe_weights.log(), -np.log(6 * TAIL), atol=0.4)
    assert ls.Estimate.from_state_dict(found.state_dict()).report() == found.report()
    np.testing.assert_allclose(found.relative_to([1] * 6).safe_weights, 1, atol=0.15)


def test_with_nothing_to_gain_the_report_says_so():
    found = ls.estimate(*shifted([1 / 3] * 3).arrays)
    assert "Keep the predictions as they are" in " ".join(found.report().split())
    np.testing.assert_allclose(found.safe_weights, 1, atol=0.05)


@pytest.mark.parametrize("method", ["bbse", "mlls", "auto", "mmd"])
def test_tokens_that_nearly_repeat_count_as_one_row(method):
    val, labels, target, _ = shifted([0.4, 0.33, 0.27], 300)
    rng = np.random.default_rng(1)
    tokens = [z[:, None] + 0.05 * rng.standard_normal((300, 12, 3)) for z in (val, target)]
    rows = ls.estimate(val, labels, target, method)
    found = ls.estimate(tokens[0], labels[:, None].repeat(12, 1), tokens[1], method)
    np.testing.assert_allclose(np.array(found.interval()), np.array(rows.interval()), atol=0.01)
    widths = [np.subtract(*np.array(f.interval(of="weights"))) for f in (found, rows)]
    np.testing.assert_allclose(*widths, rtol=0.15)
    np.testing.assert_allclose(found.safe_weights, rows.safe_weights, atol=0.06)
    assert found.error_bound() == pytest.approx(rows.error_bound(), rel=0.2)


def test_correlated_tokens_raise_no_false_alarms():
    alarms = np.zeros(2)
    for seed in range(12):
        val, labels, target, _ = shifted([1 / 3] * 3, 150, seed=seed)
        rng = np.random.default_rng(seed)
        tokens = [z[:, None] + 0.5 * rng.standard_normal((150, 20, 3)) for z in (val, target)]
        found = ls.estimate(tokens[0], labels[:, None].repeat(20, 1), tokens[1], "bbse")
        alarms += found.shift_test.rejects, found.label_shift_test.rejects
    assert alarms.max() <= 1


def test_a_nearly_perfect_classifier_shows_a_rare_class_falling():
    """Its scores are far off centre, and validation has two rows of that class."""
    labels, truth, errors = np.repeat([0, 1], [198, 2]), np.repeat([0, 1], [1996, 4]), []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        val, target = (rng.normal(20.0 * y - 6, 3) for y in (labels, truth))
        found = ls.estimate(val, labels, target, train_prior=[0.98, 0.02])
        errors.append(abs(2000 * float(found.target_prior[1]) - 4))
    assert np.mean(errors) < 2  # rows, of the 36 that are gone


def test_a_weak_models_long_tail_shows_in_five_rows_a_class():
    prior, labels = 0.9 ** np.arange(16) / (0.9 ** np.arange(16)).sum(), np.arange(80) % 16
    for seed in range(4):
        val = trained_on(prior, np.random.default_rng(seed), labels, 0.7)
        implied = ls.estimate(val, labels, val, "bbse").findings.implied_mix
        assert implied is not None and distance(implied, prior) < 0.1  # an even mix is at 0.2


def test_a_class_that_shows_only_in_other_classes_scores_is_found():
    """An untrained layer: no score favours its own class, so calibration flattens them all."""
    generator = torch.Generator().manual_seed(7)
    centres, layer = torch.randn(2, 100, 100, generator=generator)
    spectrum, labels = 0.3 / torch.arange(1, 101.0), torch.arange(100).repeat(50)
    val, _, target = (
        (centres[y] + torch.randn(len(y), 100, generator=generator)) * spectrum @ layer
        for y in (labels, labels, torch.cat([labels, torch.full((5000,), 7)]))
    )
    found = ls.estimate(val, labels, target, train_prior=torch.ones(100))
    assert found.weights[7].item() == pytest.approx(50.5, rel=0.15)
