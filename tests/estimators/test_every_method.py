"""What must hold for all methods, inputs that break other libraries included."""

import pickle

import numpy as np
import pytest
import torch
from scipy.special import softmax

import labelshift_torch as ls

from ..synthetic import METHODS, distance, shifted

pytestmark = pytest.mark.parametrize("method", METHODS)


def test_recovers_the_mix_of_a_miscalibrated_classifier(method, device):
    problem = shifted([0.5, 0.3, 0.15, 0.05], 12_000, distort=lambda z: 2 * z + [1, 0, -2, 0.5])
    arrays = [torch.tensor(x, device=device) for x in problem.arrays]
    found = ls.estimate(*arrays, method=method)
    assert found.converged
    assert distance(found.target_prior, problem.mix) < 0.02
    for vector in (found.weights, found.target_prior, found.safe_weights, *found.interval()):
        assert (vector.dtype, vector.device) == (torch.float64, device)
    torch.testing.assert_close(found.weights * found.source_prior, found.target_prior)


def test_weights_are_relative_to_the_training_mix(method):
    problem = shifted(rows=6000, distort=lambda z: z + np.log([0.1, 0.2, 0.7]))
    found = ls.estimate(*problem.arrays, method=method, train_prior=[10, 20, 70])
    np.testing.assert_allclose(found.source_prior, [0.1, 0.2, 0.7])
    assert distance(found.weights * found.source_prior, problem.mix) < 0.03


def test_is_reproducible_and_leaves_the_global_generator_alone(method):
    problem, state = shifted(), torch.get_rng_state()
    first, second = (ls.estimate(*problem.arrays, method=method, seed=3) for _ in range(2))
    assert torch.equal(first.weights, second.weights)
    assert torch.equal(state, torch.get_rng_state())


def test_does_not_depend_on_the_order_of_rows_or_classes(method):
    val, labels, target, _ = shifted()
    rows = np.random.default_rng(0).permutation(len(val))
    first = ls.estimate(val, labels, target, method=method).weights
    second = ls.estimate(val[rows], labels[rows], target[::-1], method=method).weights
    torch.testing.assert_close(first, second, atol=1e-6, rtol=0)
    renamed = ls.estimate(val[:, ::-1], 2 - labels, target[:, ::-1], method=method).weights
    torch.testing.assert_close(first, renamed.flip(0), atol=0.03, rtol=0)


def test_every_spelling_of_the_same_scores_agrees(method):
    val, labels, target, _ = shifted([0.8, 0.2])
    expected = ls.estimate(val, labels, target, method=method).weights
    margins = val[:, 1] - val[:, 0], target[:, 1] - target[:, 0]
    for first, second, inputs in (
        (val.tolist(), target.tolist(), "logits"),
        (softmax(val, 1), softmax(target, 1), "probabilities"),
        (margins[0], margins[1][:, None], "logits"),
        (softmax(val, 1)[:, 1], softmax(target, 1)[:, 1], "probabilities"),
    ):
        found = ls.estimate(first, labels.astype(float), second, method=method, inputs=inputs)
        torch.testing.assert_close(found.weights, expected, atol=1e-4, rtol=0)


def test_exact_zeros_give_the_clean_answer(method):
    val, labels, target, _ = shifted(distort=lambda z: 2.5 * z)
    clean = ls.estimate(val, labels, target, method=method).target_prior
    halves = [torch.tensor(z).softmax(1).half() for z in (val, target)]
    assert (halves[0] == 0).any()
    for (first, second), inputs in (
        (halves, "probabilities"),
        ([p.log() for p in halves], "logits"),
    ):
        found = ls.estimate(first, labels, second, method=method, inputs=inputs)
        assert distance(found.target_prior, clean) < 0.004


def test_one_hot_and_constant_scores_give_finite_answers(method):
    problem = shifted(rows=6000)
    val, target = (np.eye(3)[z.argmax(1)] for z in (problem.val, problem.target))
    found = ls.estimate(val, problem.labels, target, method=method, inputs="probabilities")
    assert distance(found.target_prior, problem.mix) < 0.03
    blind = ls.estimate(0 * val, problem.labels, 0 * target, method=method)
    np.testing.assert_allclose(blind.safe_weights, 1, atol=0.05)
    np.testing.assert_allclose(blind.weights, 1, atol=0.05)
    assert blind.lookalikes == [[0, 1, 2]]


@pytest.mark.parametrize("train_prior", [None, [0.7, 0.2, 0.1]])
def test_a_classifier_that_says_nothing_leaves_an_uneven_mix_alone(method, train_prior):
    labels, constant = np.repeat([0, 1, 2], [700, 200, 100]), np.tile([0.5, -1.0, 0.0], (1000, 1))
    found = ls.estimate(constant, labels, constant, method, train_prior)
    np.testing.assert_allclose(found.weights, 1, atol=0.05)
    np.testing.assert_allclose(found.safe_weights, 1, atol=0.05)


def test_a_perfect_classifier_is_counted_exactly(method):
    problem = shifted([0.7, 0.3, 0.0], 300, separation=12)
    found = ls.estimate(*problem.arrays, method=method)
    assert distance(found.target_prior, problem.mix) < 0.01
    assert found.safe_weights.min() > 0.01


@pytest.mark.parametrize("train_prior", [None, [0.25] * 4])
def test_a_class_without_validation_rows_is_named_and_keeps_weight_one(method, train_prior):
    val, labels, target, _ = shifted([0.6, 0.0, 0.3, 0.1], 2000)
    kept = labels != 1
    found = ls.estimate(val[kept], labels[kept], target, method, train_prior, class_names="abcd")
    assert found.unestimated == [1]
    assert found.weights[1] == 1
    assert found.weights[0] > found.weights[2] > found.weights[3]
    assert found.target_prior.sum() == pytest.approx(1)
    assert "Not estimated:" in str(found)
    assert found.correct(target).isfinite().all()


def test_validation_rows_of_one_class_only(method):
    val, _, target, _ = shifted(rows=3)
    found = ls.estimate(val, [0, 0, 0], target, method=method)
    assert found.weights.tolist() == found.safe_weights.tolist() == [1, 1, 1]
    assert found.unestimated == [1, 2]
    assert ls.Estimate.from_state_dict(found.state_dict()).report() == found.report()


def test_a_handful_of_rows_gives_a_finite_answer(method):
    val, labels, target, _ = shifted(rows=3, target_rows=1)
    found = ls.estimate(val, labels, target, method=method)
    for values in (found.weights, found.safe_weights, *found.interval(), found.correct(target)):
        assert values.isfinite().all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_row_is_named(method, bad):
    val, labels, target, _ = shifted()
    target[1234, 1] = bad
    with pytest.raises(ValueError, match="row 1234 of target_logits"):
        ls.estimate(val, labels, target, method=method)


def test_scores_that_contradict_inputs_are_refused(method):
    val, labels, target, _ = shifted()
    probabilities = softmax(val, 1), softmax(target, 1)
    for first, second, inputs in (
        (val, target, "probabilities"),
        (*probabilities, "logits"),
        (val, probabilities[1], "logits"),
    ):
        with pytest.raises(ValueError, match="inputs="):
            ls.estimate(first, labels, second, method=method, inputs=inputs)


def test_a_class_that_is_never_predicted_is_flagged_and_gets_a_wide_interval(method):
    def merged(logits):
        return np.c_[logits, np.full(len(logits), -30.0)]

    problem = shifted([0.5, 0.3, 0.2], 3000, separation=3, distort=merged)
    labels = np.where((problem.labels == 0) & (np.arange(3000) % 2 == 0), 3, problem.labels)
    found = ls.estimate(problem.val, labels, problem.target, method=method)
    low, high = found.interval()
    assert found.lookalikes == [[0, 3]]
    assert high[3] - low[3] > 0.2
    assert found.target_prior[[0, 3]].sum() == pytest.approx(problem.mix[0], abs=0.03)


def test_small_integer_labels_do_not_overflow(method):
    val, labels, target, _ = shifted(np.arange(1, 18) / 153, 340, separation=4)
    found = ls.estimate(val, torch.tensor(labels, dtype=torch.uint8), target, method=method)
    assert torch.equal(found.weights, ls.estimate(val, labels, target, method=method).weights)


def test_works_in_inference_mode_and_autocast_and_training_can_follow(method, device):
    arrays = [torch.tensor(x, device=device) for x in shifted().arrays]
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        found = ls.estimate(arrays[0].float(), arrays[1], arrays[2].float(), method=method)
        results = found.weights, found.safe_weights, found.correct(arrays[2])
    assert not any(result.is_inference() for result in results)
    expected = ls.estimate(*arrays, method=method).weights
    torch.testing.assert_close(found.weights, expected, atol=1e-4, rtol=0)


def test_pickles_before_anything_was_asked_of_it(method):
    found = ls.estimate(*shifted().arrays, method=method)
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


def test_many_classes(method, device):
    mix = np.random.default_rng(0).dirichlet([0.3] * 300)
    problem = shifted(mix, 6000, separation=4.5, distort=lambda z: 1.5 * z)
    found = ls.estimate(*(torch.tensor(x, device=device) for x in problem.arrays), method=method)
    assert distance(found.target_prior, problem.mix) < 0.06
    low, high = (bound.cpu().numpy() for bound in found.interval())
    assert ((low <= mix) & (mix <= high)).mean() > 0.8
