import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls

import labelshift_torch as ls
from labelshift_torch.solvers import simplex


def random_problem(rng, classes, kind):
    rates = rng.dirichlet([0.3] * classes, classes).T
    if kind == "good":
        rates = 0.3 * rates + 0.7 * np.eye(classes)
    elif kind != "weak":
        rank = max(1, classes // 3)
        low = rates[:, :rank] @ rng.dirichlet([0.5] * rank, classes).T
        rates = low if kind == "singular" else (1 - 1e-6) * low + 1e-6 * rates
    prior = rng.dirichlet([1.0] * classes)
    return rates * prior, rng.dirichlet([0.5] * classes)


def objective(joint, mean, weights):
    return np.sum((mean - joint @ weights) ** 2)


def scipy_optimum(joint, mean):
    """On the simplex the residual is linear in q, so a rescaled NNLS solution is exact."""
    prior = joint.sum(0)
    system = np.vstack([joint / prior - mean[:, None], np.ones(len(prior))])
    mix = nnls(system, np.eye(len(system))[-1], maxiter=100_000)[0]
    return mix / mix.sum() / prior


@pytest.mark.parametrize("kind", ["good", "weak", "singular", "nearly singular"])
@pytest.mark.parametrize(("classes", "count"), [(2, 40), (5, 40), (30, 20), (100, 4), (420, 1)])
def test_reaches_scipys_optimum(kind, classes, count, device):
    rng = np.random.default_rng(classes)
    joint, mean = map(
        np.stack, zip(*(random_problem(rng, classes, kind) for _ in range(count)), strict=True)
    )
    found = ls.solve_weights_with_status(torch.tensor(joint, device=device), mean)
    assert found.weights.device == device
    assert found.converged.all()
    for c, mu, weights in zip(joint, mean, found.weights.cpu().numpy(), strict=True):
        assert weights.min() >= 0
        assert weights @ c.sum(0) == pytest.approx(1, abs=1e-9)
        assert objective(c, mu, weights) <= objective(c, mu, scipy_optimum(c, mu)) + 1e-8


@pytest.mark.parametrize("seed", range(8))
def test_of_many_optima_takes_the_one_nearest_to_no_shift(seed):
    rng = np.random.default_rng(seed)
    joint, _ = random_problem(rng, 6, "singular")
    mean = joint / joint.sum(0) @ rng.dirichlet([0.5] * 6)
    seen = np.linalg.svd(joint)[0][:, :2].T
    nearest = minimize(
        lambda b: np.sum((b - 1) ** 2),
        np.ones(6),
        bounds=[(0, None)] * 6,
        constraints={"type": "eq", "fun": lambda b: seen @ (joint @ b - mean)},
        tol=1e-13,
    ).x
    np.testing.assert_allclose(ls.solve_weights(joint, mean), nearest, rtol=5e-3, atol=5e-3)


def test_identical_columns_share_their_weight():
    joint = np.array([[0.2, 0.2, 0.02], [0.08, 0.08, 0.03], [0.02, 0.02, 0.35]])
    weights = ls.solve_weights(joint, joint @ [2.0, 0.6, 0.55])
    np.testing.assert_allclose(weights, [1.3, 1.3, 0.55], atol=1e-7)


def test_a_very_rare_class_is_not_pulled_toward_one():
    joint = (0.8 * np.eye(3) + 0.2 / 3) * [0.6, 0.3999, 1e-4]
    truth = np.array([0.5, 0.6 / 0.3999, 1000])
    np.testing.assert_allclose(ls.solve_weights(joint, joint @ truth), truth, rtol=1e-4)


def test_an_absent_class_gets_weight_one():
    joint = [[0.4, 0.1, 0.0], [0.1, 0.4, 0.0], [0.0, 0.0, 0.0]]
    np.testing.assert_allclose(ls.solve_weights(joint, [0.65, 0.35, 0]), [1.5, 0.5, 1], atol=1e-8)


def test_leading_dimensions_broadcast_and_equal_a_loop():
    rng = np.random.default_rng(0)
    joint = np.stack([random_problem(rng, 7, kind)[0] for kind in ("good", "weak", "singular")])
    means = rng.dirichlet([0.5] * 7, (4, 1))
    looped = [[ls.solve_weights(c, mu[0]).numpy() for c in joint] for mu in means]
    np.testing.assert_allclose(ls.solve_weights(joint, means), looped, atol=1e-4, rtol=1e-4)
    assert ls.solve_weights(joint[:0], means[0, 0]).shape == (0, 7)


def test_unconstrained_is_the_plain_inverse():
    joint, mean = random_problem(np.random.default_rng(1), 6, "weak")
    found = ls.solve_weights(joint, mean, constrained=False)
    np.testing.assert_allclose(found, np.linalg.solve(joint, mean), rtol=1e-9)
    assert found.min() < 0
    with pytest.raises(ValueError, match="singular"):
        ls.solve_weights([[0.25, 0.25], [0.25, 0.25]], [0.7, 0.3], constrained=False)


def test_results_are_float64_without_gradients():
    joint = torch.tensor([[0.4, 0.1], [0.1, 0.4]], requires_grad=True)
    weights = ls.solve_weights(joint, torch.tensor([0.65, 0.35]))
    assert weights.dtype == torch.float64
    assert not weights.requires_grad


@pytest.mark.parametrize(
    ("joint", "mean", "message"),
    [
        ([[0.5, 0.5]], [0.5, 0.5], "must be"),
        ([[0.5, 0], [0, float("nan")]], [0.5, 0.5], "confusion must be finite"),
        ([[0.5, 0], [0, 0.5]], [1.5, -0.5], "target_mean must be finite and not negative"),
        ([[40, 10], [10, 40]], [0.5, 0.5], "Divide counts"),
        ([[0.8, 0.2], [0.2, 0.8]], [0.5, 0.5], "do not normalise each class"),
        (np.full((3, 2, 2), 0.25), np.full((2, 2), 0.5), "broadcast"),
    ],
)
def test_bad_input_is_named(joint, mean, message):
    with pytest.raises(ValueError, match=message):
        ls.solve_weights(joint, mean)


def test_projection_meets_its_optimality_conditions():
    generator = torch.Generator().manual_seed(0)
    points, pull = torch.randn(50, 9, generator=generator), torch.rand(9, generator=generator) + 0.1
    found = simplex.project_simplex(points.double(), pull.double())
    torch.testing.assert_close(found.sum(1), torch.ones(50).double())
    levels = (points - found) / pull
    assert (levels.amax(1, keepdim=True) - levels)[found > 0].max() < 1e-6
