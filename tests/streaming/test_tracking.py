import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import labelshift_torch as ls

from .world import World

FIRST = torch.tensor([0.6, 0.25, 0.1, 0.05], dtype=torch.float64)
SECOND = FIRST.flip(0)
TIME = torch.arange(400, dtype=torch.float64)[:, None] / 400
SHARES = {
    "constant": 0 * TIME,
    "linear": TIME,
    "square": (TIME * 8).floor() % 2,
    "sine": (4 * torch.pi * TIME).sin() ** 2,
}


def error(tracker, batches, truth):
    total = 0
    for batch, mix in zip(batches, truth, strict=True):
        total += (tracker.target_prior - mix).square().sum()
        tracker.update(batch)
    return float(total) / len(truth)


def test_the_default_beats_every_fixed_memory_across_patterns():
    world = World(warp=True)
    val, ratios = world.rows(3000), []
    for share in SHARES.values():
        truth = FIRST + share * (SECOND - FIRST)
        batches = [world.logits(10, mix) for mix in truth]
        ours = error(ls.PriorTracker(*val), batches, truth)
        fixed = [ls.PriorTracker(*val, mode="decay", memory=rows) for rows in (50, 300, 3000)]
        ratios.append([ours / error(tracker, batches, truth) for tracker in fixed])
    assert np.max(ratios) < 1.5  # never far behind the memory that suits the pattern
    assert np.exp(np.log(ratios).mean(0)).max() < 0.6


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("batch", [1, 7, 300, 20_000])
def test_any_batch_size_reaches_the_maximum_likelihood_mix(batch, seed):
    world = World(gap=1.5, seed=seed)
    tracker = ls.PriorTracker(*world.rows(20_000))
    stream = world.logits(max(1500, batch), FIRST)
    for rows in stream.split(batch):
        tracker.update(rows)
    likelihoods, best = stream.double().softmax(1), world.even
    for _ in range(300):
        best = best * (likelihoods / (likelihoods @ best)[:, None]).mean(0)
    assert (tracker.target_prior - best).abs().max() < (0.015 if batch > 1500 else 0.04)
    assert tracker.rows_seen == len(stream)


@pytest.mark.parametrize("classes", [2, 50, 1000])
def test_a_jump_to_one_class_and_back_is_followed(classes):
    world = World(classes, gap=4.0)
    tracker = ls.PriorTracker(*world.rows(max(2000, 5 * classes)))
    for heavy in (0, classes - 1):
        mix = 0.3 * world.even
        mix[heavy] += 0.7
        for _ in range(30):
            tracker.update(world.logits(32, mix))
        assert abs(tracker.target_prior[heavy] - mix[heavy]) < 0.1


def test_a_class_that_was_absent_for_long_returns():
    world = World(gap=3.0)
    tracker = ls.PriorTracker(*world.rows(2000))
    tracker.update(world.logits(100_000, [1, 0, 0, 0]))
    assert tracker.target_prior[0] > 0.98
    for _ in range(10):
        tracker.update(world.logits(10, [0, 0, 0, 1]))
    assert tracker.target_prior[3] > 0.85


def test_corrected_predictions_approach_the_bayes_posterior():
    world = World(gap=1.5, warp=True)
    tracker = ls.PriorTracker(*world.rows(10_000))
    tracker.update(world.logits(5000, FIRST))
    logits = world.logits(2000, FIRST)
    likelihood = (logits - torch.linspace(-2, 2, 4)) / 2
    bayes = (likelihood + FIRST.log()).softmax(1)
    assert (tracker.correct(logits).exp() - bayes).abs().mean() < 0.01
    assert (logits.softmax(1) - bayes).abs().mean() > 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_long_stream_does_not_choose_between_classes_that_look_alike(seed):
    world = World(3, gap=3.0, seed=seed)

    def rows(count, mix):
        logits, labels = world.rows(count, mix)
        is_twin = torch.rand(count, generator=world.generator) < 0.3
        return logits[:, [0, 0, 1, 2]], labels + ((labels > 0) | is_twin)

    tracker = ls.PriorTracker(*rows(300, None))
    tracker.update(rows(50_000, [0.6, 0.2, 0.2])[0])
    assert tracker.target_prior[:2].sum() == pytest.approx(0.6, abs=0.05)
    assert 0.5 < tracker.weights[0] / tracker.weights[1] < 2


def test_weights_are_relative_to_the_training_mix():
    world = World(gap=3.0)
    tracker = ls.PriorTracker(*world.rows(4000), train_prior=[60, 25, 10, 5])
    assert torch.allclose(tracker.target_prior, FIRST)
    tracker.update(world.logits(20_000, SECOND))
    assert torch.allclose(tracker.weights, SECOND / FIRST, rtol=0.1, atol=0.02)


def moment_match(val, labels, mean):
    means = np.stack([val.double().softmax(1)[labels == k].mean(0) for k in range(4)], 1)
    return minimize(
        lambda q: ((means @ q - mean.numpy()) ** 2).sum(),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda q: q.sum() - 1},
        tol=1e-14,
    ).x


@pytest.mark.parametrize("mode", ["window", "decay"])
@pytest.mark.parametrize("sizes", [[1] * 70, [30, 45, 200, 3], [5000]])
def test_window_and_decay_match_moments_as_scipy_does(mode, sizes):
    world = World()
    val, stream = world.rows(500), world.logits(sum(sizes), FIRST)
    tracker = ls.PriorTracker(*val, mode=mode, memory=50)
    for batch in stream.split(sizes):
        tracker.update(batch)
    age = torch.arange(len(stream)).flip(0).double()
    weights = (age < 50).double() if mode == "window" else 0.98**age
    expected = moment_match(*val, weights @ stream.double().softmax(1) / weights.sum())
    assert np.allclose(tracker.target_prior, expected, atol=1e-5)


def test_sgd_converges_to_the_moment_match():
    world = World()
    val, stream = world.rows(500), world.logits(200, [0.7, 0.3, 0, 0])
    tracker = ls.PriorTracker(*val, mode="sgd", memory=400)
    for _ in range(100):
        tracker.update(stream)
    expected = moment_match(*val, stream.double().softmax(1).mean(0))
    assert np.allclose(tracker.target_prior, expected, atol=1e-4)


@pytest.mark.parametrize("method", ["bbse", "auto"])
def test_a_tracker_from_an_estimate_goes_on_from_there(method):
    world = World(warp=True)
    logits = world.logits(3000, FIRST)
    found = ls.estimate(*world.rows(2000), logits, method=method)
    tracker = ls.PriorTracker.from_estimate(found)
    assert torch.allclose(tracker.target_prior, found.target_prior, atol=1e-6)
    assert (tracker.correct(logits).exp() - found.correct(logits).exp()).abs().max() < 0.05
    for _ in range(50):
        tracker.update(world.logits(20, SECOND))
    assert (tracker.target_prior - SECOND).abs().max() < 0.08
    with pytest.raises(ValueError, match="loaded from a file"):
        ls.PriorTracker.from_estimate(ls.Estimate.from_state_dict(found.state_dict()))
