import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from labelshift_torch.calibration.derivatives import derivatives
from labelshift_torch.calibration.family import Family
from labelshift_torch.calibration.fit import KINDS, fit_parameters
from labelshift_torch.core.rows import Rows

from ..synthetic import shifted

BIAS = np.array([1.0, -0.5, 0.0, 2.0])


def fit_calibration(scores, labels, kind):
    return fit_parameters(Rows.of(scores, None, labels), kind, None).map


def biased(rows=1200):
    problem = shifted([0.25] * 4, rows, distort=lambda z: 2.5 * z + BIAS)
    return torch.tensor(problem.val).log_softmax(1), torch.tensor(problem.labels)


@pytest.mark.parametrize("kind", ["temperature", "bcts", "vector"])
def test_classic_maps_reach_scipys_optimum(kind):
    scores, labels = biased()
    standard = log_softmax(3 * scores.numpy() / np.diff(np.sort(scores)[:, -2:]).mean(), 1)

    def posterior(x):
        scale = x[:4] if kind == "vector" else x[0]
        return log_softmax(standard * scale + (kind != "temperature") * x[4:], 1)

    best = minimize(
        lambda x: -posterior(x)[np.arange(len(labels)), labels].mean(), np.ones(8), tol=1e-9
    )
    found = fit_calibration(scores, labels, kind).log_likelihood(scores).softmax(1)
    np.testing.assert_allclose(found, np.exp(posterior(best.x)), atol=2e-3)


def test_shrunk_map_removes_real_biases_and_invents_none():
    scores, labels = biased(8000)
    truth = ((scores - torch.tensor(BIAS)) / 2.5).softmax(1)
    found = fit_calibration(scores, labels, "shrunk").log_likelihood(scores).softmax(1)
    assert (found - truth).abs().mean() < 0.01

    errors = {"bcts": 0, "shrunk": 0}
    for seed in range(5):
        few = shifted([0.05] * 20, 100, separation=2.5, seed=seed)
        scores, target = (torch.tensor(z).log_softmax(1) for z in (few.val, few.target))
        for kind in errors:
            found = fit_calibration(scores, torch.tensor(few.labels), kind).log_likelihood(target)
            errors[kind] += (found.softmax(1) - target.exp()).abs().sum()
    assert errors["shrunk"] < 0.7 * errors["bcts"]


@pytest.mark.parametrize(("kind", "top"), [("bcts", None), ("vector", None), ("shrunk", None)])
def test_derivatives_agree_with_autograd(kind, top):
    scores, labels = biased(40)
    rows = Rows.of(scores, top, labels)
    family = Family.of(rows, kind)
    chunks, mix = family.chunks(rows), torch.tensor([0.1, 0.2, 0.3, 0.4]).double()
    point = 0.2 * torch.randn(family.size, generator=torch.Generator().manual_seed(0)).double()

    def value(x):
        return (family.logs(chunks[0], x) + x[family.biases] + mix.log()).logsumexp(1).sum()

    found, hessian = (
        derivatives(family, chunks, point, mix),
        torch.autograd.functional.hessian(value, point),
    )
    torch.testing.assert_close(found.value, value(point))
    torch.testing.assert_close(found.gradient, torch.autograd.functional.jacobian(value, point))
    torch.testing.assert_close(found.hessian[0], hessian)
    response = derivatives(family, chunks, point, mix, only_biases=True).hessian[0]
    torch.testing.assert_close(response, hessian[family.biases])


@pytest.mark.parametrize("kind", KINDS)
def test_the_exported_map_is_the_fitted_one(kind):
    scores, labels = biased()
    rows = Rows.of(scores, None, labels)
    fitted = fit_parameters(rows, kind, None)
    likelihood = fitted.likelihood(rows)
    expected = likelihood.table * likelihood.scale
    found = fitted.map.log_likelihood(scores).softmax(1)
    torch.testing.assert_close(found, expected / expected.sum(1, keepdim=True))


@pytest.mark.parametrize("classes", [40, 300, 1003])
def test_cut_rows_keep_exactly_the_top_scores(classes):
    scores = torch.randn(50, classes, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    rows = Rows.of(scores, 32)
    assert torch.equal(rows.classes.sort().values.long(), scores.topk(32).indices.sort().values)


def test_cut_rows_act_as_the_matrix_that_they_stand_for():
    generator = torch.Generator().manual_seed(0)
    scores = (3 * torch.randn(30, 12, generator=generator)).double().log_softmax(1)
    rows = Rows.of(scores, 4, torch.arange(30) % 12)
    table, vector = rows.values.exp(), torch.rand(30, generator=generator).double()
    dense = rows.dense(table)
    torch.testing.assert_close(dense.sum(1), torch.ones(30).double())
    torch.testing.assert_close(dense.topk(4).values, scores.exp().topk(4).values)
    torch.testing.assert_close(rows.times(table, vector[:12]), dense @ vector[:12])
    torch.testing.assert_close(rows.column_sums(table, vector), vector @ dense)
    torch.testing.assert_close(rows.at_labels(table), dense[torch.arange(30), rows.labels])
