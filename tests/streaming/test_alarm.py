import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import binom

import labelshift_torch as ls
from labelshift_torch.streaming.alarm import Alarm, _set_penalties, _upper_bound

from .world import World


@pytest.mark.parametrize("rows", [10, 300, 5000])
def test_the_upper_bound_fails_no_more_often_than_it_says(rows):
    seen = torch.arange(rows + 1).double()
    bounds = _upper_bound(seen / rows, torch.tensor(math.log(50) / rows)).numpy()
    shares = np.linspace(0.001, 0.999, 200)
    failures = [binom.pmf(seen, rows, share)[bounds < share].sum() for share in shares]
    assert 1e-4 < max(failures) <= 1 / 50


def test_the_sets_share_out_exactly_the_error_chance():
    penalties = _set_penalties(7, torch.device("cpu"))
    sets = [s for size in range(1, 7) for s in itertools.combinations(range(7), size)]
    assert sum(math.exp(-penalties[len(s) - 1]) for s in sets) == pytest.approx(1)


def test_the_bets_are_fair_even_when_the_bounds_have_no_room():
    """With the true shares known exactly, Ville's inequality alone holds the alarm down."""
    generator, raised = torch.Generator().manual_seed(0), 0
    labels, prior = torch.arange(3), torch.full((3,), 1 / 3, dtype=torch.float64)
    for _ in range(60):
        alarm = Alarm.start(labels, labels, torch.ones(3).double(), prior, level=0.4)
        alarm.slack = alarm.slack * 1e-12
        for batch in torch.randint(3, (100, 32), generator=generator):
            alarm.update(batch, torch.ones(32).double())
        raised += bool(alarm.raised_at)
    assert raised <= 0.2 * 60


@pytest.mark.parametrize(("classes", "val_rows"), [(2, 50), (4, 300), (30, 300)])
def test_a_long_stream_does_not_mistake_the_noise_of_validation_for_shift(classes, val_rows):
    raised = 0
    for seed in range(20):
        world = World(classes, seed=seed, warp=True)
        mix = world.any_mix()
        tracker = ls.PriorTracker(*world.rows(val_rows, mix), mode="decay")
        tracker.update(world.logits(30_000, mix))
        raised += tracker.alarm
    assert raised <= 1


def test_ten_thousand_readings_raise_nothing_and_a_late_shift_is_still_found():
    world = World()
    tracker = ls.PriorTracker(*world.rows(1000), mode="decay")
    for row in world.logits(10_000).split(1):
        tracker.update(row)
        assert not tracker.alarm
    assert tracker.alarm_row is None
    tracker.update(world.logits(500, [0.7, 0.1, 0.1, 0.1]))
    assert 10_000 < tracker.alarm_row <= 10_300


def test_the_alarm_stays_up():
    world = World()
    tracker = ls.PriorTracker(*world.rows(1000))
    tracker.update(world.logits(300, [0, 0, 0, 1]))
    first = tracker.alarm_row
    tracker.update(world.logits(20_000))
    assert tracker.alarm is True
    assert tracker.alarm_row == first


def test_small_changes_to_many_classes_add_up():
    world = World(300, gap=5.0)
    tracker = ls.PriorTracker(*world.rows(6000), mode="decay")
    mix = torch.tensor([0.3, 1.7]).repeat(150)
    tracker.update(world.logits(3000))
    assert not tracker.alarm
    tracker.update(world.logits(5000, mix))
    assert tracker.alarm


def test_no_shift_means_the_training_mix_when_one_is_given():
    world, tail = World(), [0.7, 0.2, 0.08, 0.02]
    val = world.rows(2000)
    for stream_mix, expected in ((tail, False), (None, True)):
        tracker = ls.PriorTracker(*val, train_prior=tail)
        tracker.update(world.logits(20_000, stream_mix))
        assert tracker.alarm is expected


def test_a_class_that_validation_lacks_or_barely_has_raises_no_false_alarm():
    world = World(gap=4.0)
    logits, labels = world.rows(2000, [1, 1, 0.002, 0])
    tracker = ls.PriorTracker(logits, labels, train_prior=[0.45, 0.45, 0.05, 0.05])
    tracker.update(world.logits(20_000, [0.45, 0.45, 0.05, 0.05]))
    assert not tracker.alarm
    tracker.update(world.logits(1000, [0.85, 0.05, 0.05, 0.05]))
    assert tracker.alarm
