import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import labelshift_torch as ls
from labelshift_torch.core.rows import Rows
from labelshift_torch.estimators.base import Evidence
from labelshift_torch.estimators.fourier_features import FeatureMap

from ..synthetic import distance, shifted

MATCHING = ["mmd", "adversarial", "classifier"]


@pytest.mark.parametrize("method", MATCHING)
def test_embeddings_in_any_units_serve_as_well_as_scores(method, device):
    rng = np.random.default_rng(1)
    projection = rng.standard_normal((3, 12)) * np.logspace(-3, 3, 12)
    problem = shifted(rows=6000, distort=lambda z: np.c_[z @ projection + 50, np.ones(len(z))])
    arrays = (torch.tensor(x, device=device) for x in problem.arrays)
    found = ls.estimate(*arrays, method=method, inputs="features")
    assert distance(found.target_prior, problem.mix[:3]) < 0.03
    assert "Label shift by" in str(found)
    with pytest.raises(ValueError, match="knows no classifier"):
        found.correct(problem.target)


@pytest.mark.parametrize("method", MATCHING)
def test_classes_that_differ_only_in_spread_are_told_apart(method):
    rng = np.random.default_rng(0)
    labels, target_labels = np.arange(6000) % 2, (rng.random(6000) < 0.85).astype(int)
    val, target = (
        rng.standard_normal((6000, 4)) * (0.5 + y[:, None]) for y in (labels, target_labels)
    )
    found = ls.estimate(val, labels, target, method=method, inputs="features")
    assert found.target_prior[1] == pytest.approx(0.85, abs=0.03)


def test_random_features_approximate_the_kernel():
    scores = torch.tensor(shifted(rows=30).val).log_softmax(1)
    rows, ones = Rows.of(scores, None), torch.ones(3).double()
    features = FeatureMap.of(Evidence(ones, 1, ones / 3, rows=(rows, rows)), 8000, 0.5)(
        rows
    ).dense()
    points = scores.exp().numpy()
    kernel = points @ points.T + np.exp(-cdist(points, points, "sqeuclidean") / 0.5)
    np.testing.assert_allclose(features @ features.T, kernel, atol=0.04)


def test_other_methods_refuse_features():
    with pytest.raises(ValueError, match="needs class scores"):
        ls.estimate(*shifted().arrays, method="auto", inputs="features")
