import math

import numpy as np
import pytest
import torch
from scipy import stats

import labelshift_torch as ls
from labelshift_torch.core.samples import random_order
from labelshift_torch.diagnostics.shift_tests import MOST_ROWS
from labelshift_torch.diagnostics.two_sample import _permuted_sums

from ..streaming.world import World
from ..synthetic import shifted

TESTS = pytest.mark.parametrize("test", [ls.detect_shift, ls.check_label_shift])


def most_false_alarms(draws):
    """What a test of level 0.05 exceeds once in a thousand runs."""
    return stats.binom.ppf(0.999, draws, 0.05)


def hard_rows(counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return torch.eye(len(counts))[labels], labels


def test_the_fft_gives_the_sums_of_real_relabellings():
    features = torch.randn(23, 3, generator=torch.Generator().manual_seed(0)).double()
    features -= features.mean(0)
    order = random_order(23, 5, torch.device("cpu"))
    by_hand = [features[order][(order < 9).roll(turn)].sum(0) for turn in range(23)]
    assert torch.allclose(_permuted_sums(features, 9, 5), torch.stack(by_hand, 1))
    assert torch.allclose(by_hand[0], features[:9].sum(0))


@pytest.mark.parametrize(
    ("classes", "source", "target", "draws"),
    [(10, 300, 3000, 1000), (3, 50, 5000, 400), (2, 30, 30, 400), (300, 200, 300, 150)],
)
def test_detect_shift_has_uniform_p_values_with_no_shift(classes, source, target, draws):
    world = World(classes, gap=3.0, warp=True)
    mix = world.any_mix(2)
    found = [
        ls.detect_shift(*world.rows(source, mix), world.logits(target, mix), seed=draw).p_value
        for draw in range(draws)
    ]
    assert np.sum(np.array(found) <= 0.05) <= min(most_false_alarms(draws), 70)
    assert stats.kstest(found, "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    ("classes", "source", "target", "draws"),
    [
        (10, 300, 3000, 1000),
        (3, 50, 5000, 300),
        (2, 2000, 200, 300),
        (60, 200, 1000, 100),
        (400, 2000, 2000, 30),
    ],
)
def test_check_label_shift_accepts_every_mixture(classes, source, target, draws):
    world, rejected = World(classes, gap=2.5, warp=True), 0
    for draw in range(draws):
        logits = world.logits(target, world.any_mix(draw % 4))
        rejected += ls.check_label_shift(*world.rows(source), logits, seed=draw).p_value <= 0.05
    assert rejected <= min(most_false_alarms(draws), 70)


def test_check_label_shift_is_not_timid():
    world = World(3)
    found = [
        ls.check_label_shift(*world.rows(3000), world.logits(3000, [0.6, 0.3, 0.1]))
        for _ in range(200)
    ]
    assert 0.85 < np.mean([result.statistic for result in found]) < 1.1


@TESTS
def test_a_target_drawn_with_repeats_raises_no_more_false_alarms(test):
    world, rejected = World(), 0
    for _ in range(150):
        repeats = torch.randint(500, (2000,), generator=world.generator)
        rejected += test(*world.rows(2000), world.logits(500)[repeats]).p_value <= 0.05
    assert rejected <= most_false_alarms(150)


def test_detect_shift_is_about_as_strong_as_a_chi_square_on_the_true_labels():
    world, ours, oracle = World(5, gap=5.0), 0, 0
    for _ in range(150):
        (val, labels), (logits, truth) = world.rows(500), world.rows(500, [3, 2.5, 2, 2, 2])
        ours += ls.detect_shift(val, labels, logits).p_value <= 0.05
        oracle += stats.chi2_contingency([labels.bincount(), truth.bincount()]).pvalue <= 0.05
    assert ours >= 0.8 * oracle > 40


@pytest.mark.parametrize("classes", [2, 10, 100, 1000])
def test_a_new_mix_is_a_shift_and_harder_inputs_are_more_than_that(classes):
    world = World(classes, gap=4.0)
    val, mix = world.rows(3000), world.any_mix(2)
    shifted, harder = world.logits(3000, mix), world.logits(3000, mix, gap=3.0)
    assert ls.detect_shift(*val, shifted).p_value < 0.005
    assert ls.check_label_shift(*val, shifted).p_value > 0.01
    assert ls.check_label_shift(*val, harder).p_value < 0.001
    assert ls.detect_shift(*val, world.logits(3000, gap=3.0)).p_value < 0.005


def test_an_unseen_class_is_caught():
    world = World(5, gap=3.0)
    val, target = world.rows(2000, [1, 1, 1, 1, 0]), world.logits(2000, [1, 4, 2, 2, 1])
    assert ls.check_label_shift(val[0][:, :4], val[1], target[:, :4]).p_value < 0.001
    assert ls.check_label_shift(*val, target).p_value < 0.001


def test_classes_that_miss_a_small_validation_set_by_chance_are_no_alarm():
    world = World(50, gap=4.0)
    found = [ls.check_label_shift(*world.rows(100), world.logits(2000)) for _ in range(60)]
    assert sum(result.p_value <= 0.05 for result in found) <= most_false_alarms(60)


def test_nor_are_the_thousands_that_miss_a_large_one():
    world = World(3000, gap=5.0)
    val = world.rows(4500)
    assert ls.check_label_shift(*val, world.logits(6000)).p_value > 0.01
    mix = world.even.clone()
    mix[val[1].bincount().argmin()] = 0.3
    assert ls.check_label_shift(*val, world.logits(6000, mix)).p_value < 0.001


@TESTS
def test_a_stuck_input_is_caught(test):
    world = World()
    assert test(*world.rows(1000), torch.tensor([[0.3, 0.1, -0.2, 0.0]] * 1000)).p_value < 0.005


@TESTS
def test_distance_measures_the_change_and_not_the_sample(test):
    world = World(gap=3.0)

    def distance(rows, gap):
        return test(*world.rows(rows), world.logits(rows, gap=gap)).distance

    assert distance(20_000, 3.0) < 0.05
    assert distance(2000, 2.5) == pytest.approx(distance(20_000, 2.5), rel=0.25)
    assert distance(20_000, 2.0) > 1.5 * distance(20_000, 2.5)


def test_counts_with_an_empty_cell():
    val, labels = hard_rows([50, 50, 0])
    result = ls.detect_shift(val, labels, hard_rows([45, 45, 10])[0], inputs="probabilities")
    assert 1 / 200 <= result.p_value <= 0.02  # Fisher's exact test gives 0.003
    assert ls.detect_shift(val, labels, val, inputs="probabilities").p_value == 1


def test_hard_predictions_fit_any_mix_and_tie_without_false_alarms():
    rng, rejected = np.random.default_rng(0), 0
    for draw in range(300):
        val, labels = hard_rows(rng.multinomial(50, [0.7, 0.28, 0.02]))
        target = hard_rows(rng.multinomial(5000, [0.7, 0.28, 0.02]))[0]
        result = ls.detect_shift(val, labels, target, inputs="probabilities", seed=draw)
        rejected += result.p_value <= 0.05
    assert rejected <= most_false_alarms(300)
    arguments = *hard_rows([40, 40, 40]), hard_rows([500, 10, 0])[0]
    assert ls.check_label_shift(*arguments, inputs="probabilities").p_value > 0.5


def test_train_prior_names_the_mix_that_counts_as_no_shift():
    world, tail = World(), [0.6, 0.25, 0.1, 0.05]
    val = world.rows(2000)
    assert ls.detect_shift(*val, world.logits(2000), tail).p_value < 0.005
    found = [ls.detect_shift(*world.rows(500), world.logits(500, tail), tail) for _ in range(150)]
    assert sum(result.p_value <= 0.05 for result in found) <= most_false_alarms(150)


@TESTS
@pytest.mark.parametrize("classes", [3, 300])
@pytest.mark.parametrize(("source", "target"), [(1, 1), (3, 1), (1, 50), (3, 3), (200, 2)])
def test_a_handful_of_rows_proves_nothing(test, classes, source, target):
    world = World(classes)
    result = test(*world.rows(source), world.logits(target))
    assert 0.005 < result.p_value <= 1
    assert math.isfinite(result.statistic + result.distance)


@TESTS
def test_constant_and_equal_outputs_are_no_shift(test):
    val, labels = World(warp=True).rows(300)
    assert test(val, labels, val).p_value > 0.9
    assert test(-torch.ones(300, 4), labels, -torch.ones(100, 4)).p_value > 0.9


@TESTS
def test_every_form_of_input_gives_one_answer(test, device):
    world = World(2, gap=1.5)
    (val, labels), target = world.rows(300), world.logits(300, gap=1.3)
    expected = pytest.approx(test(val, labels, target).p_value, abs=0.01)
    odds = [(x[:, 1] - x[:, 0]).double() for x in (val, target)]
    assert test(odds[0].tolist(), labels.tolist(), odds[1].numpy()).p_value == expected
    chances = [x.sigmoid() for x in odds]
    assert test(chances[0], labels.byte(), chances[1], inputs="probabilities").p_value == expected
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert test(val.to(device), labels, target.to(device)).p_value == expected


@TESTS
@pytest.mark.cuda
@pytest.mark.parametrize("classes", [10, 300])
def test_a_gpu_gives_the_cpus_answer(test, classes):
    world = World(classes, gap=3.0)
    arguments = *world.rows(2000), world.logits(2000)
    on_gpu = test(*(part.cuda() for part in arguments))
    assert on_gpu.p_value == pytest.approx(test(*arguments).p_value, abs=0.03)


@TESTS
def test_exact_zeros_change_no_verdict(test):
    world = World(gap=4.0)
    val, labels = world.rows(1000)
    for gap, rejected in ((4.0, False), (3.0, True)):
        probs = [x.softmax(1).half() for x in (val, world.logits(1000, gap=gap))]
        assert (test(probs[0], labels, probs[1], inputs="probabilities").p_value < 0.01) == rejected


@TESTS
def test_a_long_sorted_target_is_sampled_at_random_and_checked_in_full(test):
    world = World(2)
    val, (target, truth) = world.rows(2000), world.rows(300_000)
    target, state = target[truth.argsort()], torch.get_rng_state()
    result = test(*val, target)
    assert (result.num_source, result.num_target) == (2000, MOST_ROWS)
    assert result.p_value > 0.01
    assert result == test(*val, target)
    assert torch.equal(torch.get_rng_state(), state)
    target[234_567, 0] = math.nan
    with pytest.raises(ValueError, match="row 234567 of target_logits"):
        test(*val, target)


@TESTS
def test_bad_input_is_refused(test):
    val, labels = World().rows(100)
    for arguments, message in (
        ((val.softmax(1), labels, val), 'inputs="probabilities"'),
        ((val, labels + 1, val), "of val_labels is not a class index"),
        ((val, labels[:50], val), "val_labels must hold one value for each"),
        ((val, None, val), "val_labels must be"),
        ((val, labels, val[:, :3]), "both must come from one classifier"),
        ((val, labels, val[:0]), "no rows in target_logits"),
    ):
        with pytest.raises(ValueError, match=message):
            test(*arguments)


@pytest.mark.parametrize("concentration", [None, 4.0])
def test_a_balanced_validation_set_of_many_classes_neither_alarms_nor_hides(concentration):
    mix = (
        np.random.default_rng(0).dirichlet([concentration] * 300)
        if concentration
        else [1 / 300] * 300
    )
    problems = (shifted(mix, 3000, separation=5, seed=seed) for seed in range(3))
    rejections = [ls.detect_shift(*problem.arrays).rejects for problem in problems]
    assert rejections == [bool(concentration)] * 3
