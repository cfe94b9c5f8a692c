"""No tensor is made on torch's default device: with that set to "meta", any such tensor fails."""

import numpy as np
import pytest
import torch

import labelshift_torch as ls

from .synthetic import METHODS, shifted


@pytest.fixture(params=[3, 420])
def arrays(request):
    mix = np.random.default_rng(0).dirichlet([1] * request.param)
    return [torch.tensor(x) for x in shifted(mix, 1300, separation=4).arrays]


@pytest.mark.parametrize("method", METHODS)
def test_estimates(arrays, method):
    def results():
        found = ls.estimate(*arrays, method, train_prior=[1] * arrays[0].shape[1])
        return found.report(), found.error_bound(), found.correct(arrays[2][:5]).tolist()

    with torch.device("meta"):
        found = results()
    assert found == results()


@pytest.mark.parametrize("mix", [(0.8, 0.2), (0.6, 0.3, 0.1)])
def test_groups_and_decisions(mix):
    val, labels, target = (torch.tensor(x) for x in shifted(mix, 400).arrays)

    def results():
        found = ls.estimate(val, labels, target, groups=["a", "b"] * 200)
        sets = found.prediction_sets(target[:2], groups=["b", "c"])
        return found.to_html(), sets.tolist(), found.decide(target[:2], [1] * len(mix)).tolist()

    with torch.device("meta"):
        found = results()
    assert found == results()


@pytest.mark.parametrize("mode", ["adaptive", "window", "decay", "sgd"])
def test_the_tracker(arrays, mode):
    def results():
        tracker = ls.PriorTracker(*arrays[:2], mode=mode)
        tracker.update(arrays[2][:100])
        return tracker.target_prior.tolist(), tracker.alarm, tracker.correct(arrays[2][:5]).tolist()

    with torch.device("meta"):
        found = results()
    assert found == results()
