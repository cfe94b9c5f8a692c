import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax

import labelshift_torch as ls

from ..synthetic import distance, shifted


def moments(problem, hard=False):
    classes = problem.val.shape[1]
    val, target = (
        np.eye(classes)[z.argmax(1)] if hard else softmax(z, 1)
        for z in (problem.val, problem.target)
    )
    return val.T @ np.eye(classes)[problem.labels] / len(val), target.mean(0)


@pytest.mark.parametrize("method", ["bbse", "bbse-hard", "kl"])
def test_inside_the_simplex_it_is_the_inverse(method):
    problem = shifted()
    expected = np.linalg.solve(*moments(problem, method == "bbse-hard"))
    np.testing.assert_allclose(ls.estimate(*problem.arrays, method).weights, expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_kl_reaches_scipys_optimum_on_the_boundary(seed):
    problem = shifted([0.7, 0.3, 0, 0, 0, 0], 120, separation=0.8, seed=seed)
    joint, mean = moments(problem)

    def loss(weights):
        return -mean @ np.log(joint @ weights)

    total = {"type": "eq", "fun": lambda weights: weights.mean() - 1}
    best = minimize(loss, np.ones(6), bounds=[(0, None)] * 6, constraints=total, tol=1e-14)
    found = ls.estimate(*problem.arrays, "kl").weights.numpy()
    assert found.min() < 1e-9
    assert loss(found) <= best.fun + 1e-10


@pytest.mark.parametrize("alpha", [0.0, 0.01, 0.15, 0.3, 50.0])
@pytest.mark.parametrize("mix", [[0.4, 0.3, 0.2, 0.1], [0.8, 0.2, 0, 0]])
def test_rlls_agrees_with_quapy(alpha, mix):
    aggregative = pytest.importorskip("quapy.method.aggregative")
    from quapy.classification.methods import MockClassifierFromPosteriors

    problem = shifted(mix, 400, separation=1.5, distort=lambda z: z + np.array([1, 0, 0, -1]))
    classifier = MockClassifierFromPosteriors().fit(None, np.arange(4))
    peer = aggregative.RLLS(classifier, fit_classifier=False, val_split=None, alpha=alpha)
    expected = peer.fit(softmax(problem.val, 1), problem.labels).predict(softmax(problem.target, 1))
    found = ls.estimate(*problem.arrays, ls.RLLS(alpha=alpha))
    assert found.converged
    np.testing.assert_allclose(found.target_prior, expected, atol=2e-3)


@pytest.mark.parametrize("method", ["bbse", "bbse-hard", "rlls", "kl", "mlls"])
def test_the_validation_rows_as_target_give_weights_of_one(method):
    val, labels, _, _ = shifted(rows=500, separation=1, distort=lambda z: 2 * z + [3, 0, -1])
    np.testing.assert_allclose(ls.estimate(val, labels, val, method).weights, 1, atol=1e-4)


@pytest.mark.parametrize("method", ["bbse", "kl", "rlls", "mmd"])
def test_too_many_classes_are_refused_before_any_work(method):
    with pytest.raises(ValueError, match=r"at most 12,000 classes.*'auto'"):
        ls.ShiftStatistics(100_000, method)


def test_rlls_finds_a_shift_among_hundreds_of_classes():
    problem = shifted(np.random.default_rng(0).dirichlet([0.3] * 600), 6000, separation=3.5)
    assert distance(ls.estimate(*problem.arrays, "rlls").target_prior, problem.mix) < 0.2
    assert distance(ls.estimate(*problem.arrays, ls.RLLS(0.01)).target_prior, problem.mix) > 0.35
