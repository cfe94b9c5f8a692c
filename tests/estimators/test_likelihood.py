import numpy as np
import pytest
import torch
from scipy import integrate, stats
from scipy.special import softmax

import labelshift_torch as ls
from labelshift_torch.estimators.base import Evidence, Noise
from labelshift_torch.estimators.quadrature import BetaMixture, Measurement
from labelshift_torch.estimators.shrinkage import posterior_mix

from ..synthetic import distance, shifted


@pytest.mark.parametrize("mix", [[0.5, 0.3, 0.2], [0.9, 0.1, 0, 0, 0]])
@pytest.mark.parametrize("separation", [0.7, 2.5])
def test_uncalibrated_mlls_agrees_with_quapys_em(mix, separation):
    aggregative = pytest.importorskip("quapy.method.aggregative")
    problem, even = shifted(mix, 300, separation=separation), np.full(len(mix), 1 / len(mix))
    expected = aggregative.EMQ.EM(even, softmax(problem.target, 1), epsilon=1e-10)[0]
    found = ls.estimate(*problem.arrays, ls.MLLS(calibration="none"))
    np.testing.assert_allclose(found.target_prior, expected, atol=1e-4)


def test_large_float32_tables_reach_the_same_optimum():
    problem = shifted(np.random.default_rng(0).dirichlet([0.3] * 60), 6000, separation=2.5)
    scores, mix = softmax(problem.target, 1), np.full(60, 1 / 60)
    for _ in range(2000):
        mix = mix * ((1 / (scores @ mix)) @ scores) / len(scores)
    found = ls.estimate(*problem.arrays, ls.MLLS(calibration="none"))
    assert found.converged
    assert distance(found.target_prior, mix) < 1e-4


@pytest.mark.parametrize("calibration", ["temperature", "bcts", "vector", "shrunk"])
def test_both_sides_are_calibrated(calibration):
    problem = shifted(rows=9000, separation=1.2, distort=lambda z: 5 * z)
    raw = ls.estimate(*problem.arrays, ls.MLLS("none")).target_prior
    found = ls.estimate(*problem.arrays, ls.MLLS(calibration)).target_prior
    assert distance(found, problem.mix) < 0.02 < 0.08 < distance(raw, problem.mix)


@pytest.mark.parametrize("method", ["mlls", "auto"])
def test_labelled_target_rows_help_a_weak_classifier(method):
    errors = np.zeros(2)
    for seed in range(6):
        problem = shifted(rows=60, target_rows=1000, separation=0.5, seed=seed)
        few = np.where(np.arange(1000) < 200, problem.target_labels, -1)
        for index, labels in enumerate((None, few)):
            found = ls.estimate(*problem.arrays, method, target_labels=labels)
            errors[index] += distance(found.target_prior, problem.mix)
    assert errors[1] < 0.6 * errors[0]
    found = ls.estimate(*problem.arrays, method, target_labels=problem.target_labels)
    assert distance(found.target_prior, problem.mix) < 1e-3


def test_other_methods_refuse_target_labels():
    problem = shifted()
    with pytest.raises(ValueError, match="'auto' or 'mlls'"):
        ls.estimate(*problem.arrays, "bbse", target_labels=problem.target_labels)


@pytest.mark.parametrize("kind", [ls.MLLS, ls.Auto])
def test_keeping_only_top_scores_costs_little(kind):
    mix = np.random.default_rng(0).dirichlet([0.5] * 300)
    problem = shifted(mix, 6000, separation=3.5, distort=lambda z: 1.5 * z)
    cut, whole = (ls.estimate(*problem.arrays, kind(top_scores=top)) for top in (32, None))
    assert distance(cut.target_prior, problem.mix) < 1.1 * distance(whole.target_prior, problem.mix)


def test_auto_is_right_where_no_calibration_map_is():
    """With 40 classes there is no mixing matrix, and no bias can mend two swapped columns."""
    mix = np.r_[0.4, 0.01, np.full(38, 0.59 / 38)]
    problem = shifted(mix, 12_000, separation=3.5, distort=lambda z: z[:, [1, 0, *range(2, 40)]])
    assert distance(ls.estimate(*problem.arrays, "mlls").target_prior, problem.mix) > 0.2
    assert distance(ls.estimate(*problem.arrays, "auto").target_prior, problem.mix) < 0.06


@pytest.mark.parametrize("mix", [[0.1] * 10, [0.55] + [0.05] * 9])
def test_auto_beats_mlls_on_a_small_validation_set(mix):
    problems = [shifted(mix, 100, 2000, seed=seed) for seed in range(5)]
    auto, mlls = (
        sum(distance(ls.estimate(*p.arrays, method).target_prior, p.mix) for p in problems)
        for method in ("auto", "mlls")
    )
    assert auto < 0.6 * mlls


@pytest.mark.parametrize("shape", [0.1, 0.7, 5.0, 300.0])
@pytest.mark.parametrize("mean", [-0.05, 0.01, 0.08, 0.3])
def test_beta_times_normal_moments_agree_with_scipy(shape, mean):
    def moment(power):
        def density(u):  # in u = x^shape the beta's pole is gone
            x = u ** (1 / min(shape, 1))
            weight = stats.beta.pdf(x, shape, 9 * shape) * x / (u * min(shape, 1))
            return weight * stats.norm.pdf(x, mean, 0.03) * x**power

        peaks = np.array([0.01, 0.05, 0.1, 0.2, 0.3]) ** min(shape, 1)
        return integrate.quad(density, 1e-9, 0.99, points=peaks, epsabs=0, limit=200)[0]

    mass, first, second = map(moment, range(3))
    measured = Measurement(*torch.tensor([[mean], [0.03**2], [0.03**2], [0], [0], [0]]).double())
    prior = BetaMixture(*torch.tensor([[[0.1]], [[10 * shape]]]).double(), 1e12)
    found = prior.moments(measured).flatten()
    expected = [mass, first / mass, second / mass - (first / mass) ** 2]
    np.testing.assert_allclose([found[0].exp(), *found[1:]], expected, rtol=0.02)


@pytest.mark.parametrize(("spread", "kept"), [(1e-4, (0.99, 1.01)), (3.0, (-0.01, 0.01))])
def test_shrinkage_follows_the_noise(spread, kept):
    even = torch.full((4,), 0.25).double()
    seen = torch.tensor([0.4, 0.3, 0.2, 0.1]).double()
    covariance = spread**2 * (torch.eye(4) - even)
    evidence = Evidence(400 * even, 10_000, even)
    found = posterior_mix(Noise(seen, covariance, 0 * covariance), evidence).rows_mix
    assert kept[0] < (found - even) @ (seen - even) / (seen - even).square().sum() < kept[1]


def test_a_million_float32_rows_converge_on_the_optimum():
    problem = shifted([0.6, 0.3, 0.095, 0.005], 2000, 1_000_000, separation=3.0)
    found = ls.estimate(*problem.arrays, ls.MLLS(calibration="none"))
    scores, mix = softmax(problem.target, 1), found.target_prior.numpy()
    assert found.converged
    np.testing.assert_allclose((1 / (scores @ mix)) @ scores / len(scores), 1, atol=2e-4)


def test_sampling_a_long_target_leaves_the_interval_as_it_is(monkeypatch):
    problem = shifted([0.7, 0.299, 0.001], 150_000, separation=1.5)
    sampled = torch.stack(ls.estimate(*problem.arrays).interval())
    monkeypatch.setattr("labelshift_torch.estimators.posterior_equations.SAMPLE_ROWS", 10**6)
    monkeypatch.setattr("labelshift_torch.calibration.fit.SAMPLE_ROWS", 10**6)
    whole = torch.stack(ls.estimate(*problem.arrays).interval())
    assert ((sampled - whole).abs() < 0.05 * (whole[1] - whole[0])).all()
