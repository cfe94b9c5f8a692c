"""The inputs change along with the mix."""

import pytest
import torch

import labelshift_torch as ls
from labelshift_torch.alignment.features import ChangeFeatures, weighted_sum

from .world import SKEWED, accuracy, best_accuracy, changed, mix_error, rows

VAL = rows(2000)
CLEAN, LABELS = rows(2000, SKEWED, 1)
TARGET = changed(CLEAN)


@pytest.fixture(scope="module")
def found():
    return ls.estimate(*VAL, TARGET)


def collected(method, **options):
    statistics = ls.ShiftStatistics(5, method, keep_rows=True)
    statistics.update_source(*VAL)
    statistics.update_target(TARGET)
    return statistics.estimate(**options)


def test_the_jacobian_is_autograds():
    generator = torch.Generator().manual_seed(0)
    table, moves = torch.randn(2, 30, 4, generator=generator, dtype=torch.float64)
    features, weights = ChangeFeatures(table[0], torch.tensor(0.7), table[1]), moves[:, 0].abs()
    expected = torch.autograd.functional.jacobian(
        lambda step: weighted_sum(weights, features(table + step * moves)), table.new_zeros(4)
    )
    found = features.jacobian(features(table), weights[:, None] * moves)
    torch.testing.assert_close(found, expected)
    alike = weights[:, None], weights[:, None].expand_as(table)
    torch.testing.assert_close(*(features.jacobian(features(table), each) for each in alike))


def test_the_mix_and_the_best_accuracy_are_recovered(found):
    assert found.verdict == "input_shift" and found.trust > 0.9
    assert mix_error(found.target_prior, LABELS) < 0.03
    assert accuracy(found.correct(TARGET), LABELS) > best_accuracy(CLEAN, LABELS) - 0.01
    low, high = found.interval(0.99)
    assert ((low < torch.tensor(SKEWED)) & (torch.tensor(SKEWED) < high)).all()
    assert "Not alone" in found.report() and "trained on" in " ".join(found.report().split())


@pytest.mark.parametrize("mix", [(0.5, 0.5), (0.85, 0.15), (0.15, 0.85)])
def test_two_classes(mix):
    clean, labels = rows(3000, mix, 1, 2.0)
    found = ls.estimate(*rows(3000, (0.5, 0.5), 0, 2.0), changed(clean))
    assert mix_error(found.target_prior, labels) < 0.03
    assert accuracy(found.correct(changed(clean)), labels) > best_accuracy(clean, labels) - 0.015


def test_label_shift_alone_is_left_as_it_is():
    for mix, verdict in ((SKEWED, "label_shift"), ((0.2,) * 5, "no_shift")):
        found = ls.estimate(*VAL, rows(2000, mix, 1)[0])
        assert (found.verdict, found.trust, found.alignment) == (verdict, 1, None)


@pytest.mark.parametrize("method", ["bbse", "mlls"])
def test_a_named_method_keeps_its_answer_but_corrects_and_trains_safely(method):
    found, unchecked = collected(method), collected(method, check=False)
    torch.testing.assert_close(found.weights, unchecked.weights)
    assert (unchecked.alignment, unchecked.trust, unchecked.verdict) == (None, 1, "unexplained")
    assert mix_error(unchecked.safe_weights * found.source_prior, LABELS) > 0.1
    assert mix_error(found.safe_weights * found.source_prior, LABELS) < 0.03
    assert accuracy(found.correct(TARGET), LABELS) > best_accuracy(CLEAN, LABELS) - 0.01


def test_correctors_and_saved_estimates_carry_the_alignment(found, tmp_path):
    found.save(tmp_path / "found.pt")
    loaded, expected = ls.Estimate.load(tmp_path / "found.pt"), found.correct(TARGET)
    assert (loaded.verdict, loaded.report()) == (found.verdict, found.report())
    torch.testing.assert_close(loaded.correct(TARGET), expected)
    traced = torch.fx.symbolic_trace(found.alignment)
    torch.testing.assert_close(traced(TARGET), found.alignment(TARGET))
    torch.testing.assert_close(found.corrector()(TARGET), expected, atol=1e-4, rtol=0)
    unshifted = found.corrector(shifted=False)(VAL[0])
    assert (unshifted.exp() - VAL[0].softmax(1)).abs().mean() < 0.01


@pytest.mark.parametrize("mode", ["adaptive", "window"])
def test_the_tracker_follows_an_aligned_stream(found, mode):
    clean, labels = rows(2000, SKEWED[::-1], 2)
    tracker = ls.PriorTracker.from_estimate(found, mode=mode)
    tracker = ls.PriorTracker.from_state_dict(tracker.state_dict())
    for batch in changed(clean).split(200):
        tracker.update(batch)
    assert mix_error(tracker.target_prior, labels) < 0.06
    assert accuracy(tracker.correct(changed(clean)), labels) > best_accuracy(clean, labels) - 0.015


def test_a_class_with_no_validation_rows_keeps_its_share():
    val, target = (torch.cat([z, z.amin(1, True) - 9], 1) for z in (VAL[0], TARGET))
    found = ls.estimate(val, VAL[1], target)
    assert found.verdict == "input_shift" and found.weights[5] == 1
    assert accuracy(found.correct(target), LABELS) > best_accuracy(CLEAN, LABELS) - 0.02
