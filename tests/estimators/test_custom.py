"""An estimator of one's own needs only public names."""

import numpy as np
import pytest
import torch
from scipy import stats

import labelshift_torch as ls

from ..synthetic import shifted


class AdjustedCount:
    """Rogan and Gladen's (1978) prevalence, for two classes."""

    name, needs, max_classes = "adjusted count", "hard", 2

    def fit(self, evidence: ls.Evidence) -> ls.Fit:
        rates = evidence.hard.first[:2, 1] / evidence.counts
        share = (evidence.hard.target[1] / evidence.num_target - rates[0]) / rates.diff()[0]
        mix, scatter = torch.stack([1 - share, share]), rates * (1 - rates) / rates.diff() ** 2
        opposed = 2 * torch.eye(2).double() - 1
        validation = (mix**2 / evidence.effective_counts) @ scatter * opposed
        target = mix @ scatter / evidence.effective_target_rows * opposed
        return ls.Fit(mix.clamp(0, 1), True, ls.Noise(mix, validation, target))


def test_it_gets_intervals_safe_weights_corrections_and_a_report():
    problem, method = shifted([0.8, 0.2], 4000), AdjustedCount()
    found = ls.estimate(*problem.arrays, method)
    assert isinstance(method, ls.Estimator)
    expected = ls.estimate(*problem.arrays, "bbse-hard")
    torch.testing.assert_close(found.target_prior, expected.target_prior)
    np.testing.assert_allclose(np.array(found.interval()), np.array(expected.interval()), atol=2e-3)
    np.testing.assert_allclose(found.safe_weights, [1.6, 0.4], atol=0.06)
    errors = (found.correct(problem.target).argmax(1).numpy() != problem.target_labels).mean()
    cut = np.log(4) / 2  # on the difference of the features, which is N(±2, 2)
    best = [0.8, 0.2] @ stats.norm.cdf([-2 - cut, cut - 2], scale=2**0.5)
    assert errors == pytest.approx(best, abs=0.012)
    assert "Label shift by adjusted count" in found.report()
