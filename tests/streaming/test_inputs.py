import math

import numpy as np
import pytest
import torch

import labelshift_torch as ls

from .test_state import MODES
from .world import World

MIX = [0.6, 0.25, 0.1, 0.05]


def followed(val, labels, stream, **settings):
    tracker = ls.PriorTracker(val, labels, **settings)
    for first in range(0, len(stream), 50):
        tracker.update(stream[first : first + 50])
    return tracker


@pytest.mark.parametrize("mode", MODES)
def test_exact_zeros_and_minus_infinity_give_the_clean_answer(mode):
    world = World(gap=4.0)
    (val, labels), stream = world.rows(2000), world.logits(1000, MIX)
    clean = followed(val, labels, stream, mode=mode).target_prior
    val, stream = val.softmax(1).half(), stream.softmax(1).half()
    assert (stream == 0).any()
    for tracker in (
        followed(val, labels, stream, mode=mode, inputs="probabilities"),
        followed(val.float().log(), labels, stream.float().log(), mode=mode),
    ):
        assert torch.allclose(tracker.target_prior, clean, atol=0.01)


def test_lists_arrays_and_one_score_a_row():
    world = World(2)
    (val, labels), stream = world.rows(500), world.logits(500, [0.8, 0.2])
    expected = followed(val, labels, stream).target_prior
    val, stream = val[:, 1] - val[:, 0], stream[:, 1] - stream[:, 0]
    for tracker in (
        followed(val.tolist(), labels.tolist(), stream.tolist()),
        followed(val.numpy(), labels.numpy().astype(np.uint8), stream[:, None].numpy()),
        followed(val.sigmoid(), labels, stream.sigmoid(), inputs="probabilities"),
    ):
        assert torch.allclose(tracker.target_prior, expected, atol=1e-3)
        tracker.update([])
        assert tracker.correct([]).shape == (0, 2)
        assert tracker.rows_seen == 500


def test_uint8_labels_with_17_classes():
    world = World(17, gap=3.0)
    (val, labels), stream = world.rows(1000), world.logits(100)
    small = followed(val, labels.to(torch.uint8), stream)
    assert torch.equal(small.target_prior, followed(val, labels, stream).target_prior)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("train_prior", [None, [1, 1, 1, 1]])
@pytest.mark.parametrize(("val_mix", "missing"), [([1, 1, 0, 1], [2]), ([1, 0, 0, 0], [1, 2, 3])])
def test_a_class_with_no_validation_row_keeps_weight_one(mode, train_prior, val_mix, missing):
    world = World()
    stream = world.logits(200)
    tracker = followed(*world.rows(30, val_mix), stream, mode=mode, train_prior=train_prior)
    assert tracker.unestimated == missing
    assert tracker.weights.isfinite().all()
    assert tracker.weights[missing].tolist() == [1] * len(missing)
    assert tracker.target_prior.sum() == pytest.approx(1)
    assert tracker.correct(stream).isfinite().all()


@pytest.mark.parametrize("mode", MODES)
def test_a_classifier_that_says_nothing_leaves_the_weights_at_one(mode):
    labels = torch.tensor([0] * 70 + [1] * 20 + [2] * 10)
    tracker = followed(-torch.ones(100, 3), labels, -torch.ones(5000, 3), mode=mode)
    assert torch.allclose(tracker.weights, torch.ones(3).double(), atol=0.1)
    assert not tracker.alarm


@pytest.mark.parametrize("mode", MODES)
def test_the_validation_rows_as_a_stream_give_weights_near_one(mode):
    val, labels = World(warp=True).rows(3000, MIX)
    tracker = followed(val, labels, val, mode=mode, memory=None if mode == "adaptive" else 3000)
    assert (tracker.target_prior - tracker.source_prior).abs().max() < 0.02


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_row_is_named_and_the_stream_goes_on_without_its_batch(bad):
    world = World()
    val, stream = world.rows(500), world.logits(100, MIX)
    tracker, clean = followed(*val, stream), followed(*val, stream)
    broken = stream.clone()
    broken[7, 2] = bad
    with pytest.raises(ValueError, match="row 107 of the stream holds NaN or infinity"):
        tracker.update(broken)
    with pytest.raises(ValueError, match="row 7 of logits"):
        tracker.correct(broken)
    tracker.update(stream)
    clean.update(stream)
    assert torch.equal(tracker.target_prior, clean.target_prior)


def test_inputs_are_never_guessed():
    world = World()
    (val, labels), stream = world.rows(500), world.logits(100)
    with pytest.raises(ValueError, match='inputs="probabilities"'):
        ls.PriorTracker(val.softmax(1), labels)
    with pytest.raises(ValueError, match='inputs="logits"'):
        ls.PriorTracker(val.softmax(1), labels, inputs="probabilities").update(stream)
    tracker = ls.PriorTracker(val, labels)
    with pytest.raises(ValueError, match='inputs="probabilities"'):
        tracker.update(stream.softmax(1))
    tracker.update(stream)
    assert tracker.rows_seen == 100
    with pytest.raises(ValueError, match='inputs="probabilities"'):
        tracker.correct(stream.softmax(1))


def test_a_few_logits_may_look_like_probabilities():
    tracker = ls.PriorTracker(*World(2).rows(100))
    tracker.update([[0.3, 0.7]])
    assert tracker.rows_seen == 1
    tracker = ls.PriorTracker(*World(2).rows(100))
    tracker.update(torch.linspace(0, 1, 20))
    with pytest.raises(ValueError, match='inputs="probabilities"'):
        tracker.update(torch.linspace(0, 1, 300))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "em"}, "mode must be one of"),
        ({"memory": 100}, "chooses its own memory"),
        ({"mode": "decay", "memory": 0.99}, "whole number of rows"),
        ({"mode": "window", "memory": 10**10}, "too large to keep"),
        ({"level": 5}, "between 0 and 1"),
        ({"inputs": "features"}, "inputs must be one of"),
        ({"train_prior": [1, 1]}, "each of the 4 classes"),
        ({"train_prior": [1, 1, 1, 0]}, "train_prior is 0"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ls.PriorTracker(*World().rows(100), **settings)


@pytest.mark.parametrize("shape", [(4,), (5, 3)])
def test_a_batch_of_another_width_is_refused(shape):
    with pytest.raises(ValueError, match=r"must have shape \[rows, 4\]"):
        ls.PriorTracker(*World().rows(100)).update(torch.randn(shape))
