"""What to do with a row: costs and prediction sets."""

import numpy as np
import pandas as pd
import pytest
import torch

import labelshift_torch as ls

from ..synthetic import shifted

NAMES = ["well", "ill", "dying"]
COSTS = np.array([[0, 1, 1], [5, 0, 1], [40, 10, 0]])


def test_decisions_cost_what_the_best_possible_do():
    val, labels, target, truth = shifted(rows=6000, separation=1.5)
    found = ls.estimate(2 * val + [1, 0, 0], labels, 2 * target + [1, 0, 0], class_names=NAMES)
    best = ((np.exp(target) * [0.6, 0.3, 0.1]) @ COSTS).argmin(1)
    target = 2 * target + [1, 0, 0]
    decided = found.decide(target, COSTS)
    assert COSTS[truth, decided].mean() < 1.03 * COSTS[truth, best].mean()

    table = pd.DataFrame(COSTS, NAMES, NAMES).iloc[::-1, [1, 2, 0]]
    assert torch.equal(found.decide(target, table), decided)
    asked = found.decide(target, table.assign(ask=0.3))
    assert torch.equal(asked, found.decide(target, np.c_[COSTS, [0.3] * 3]))
    assert (asked == 3).any()
    missing = found.decide(target, {"ill": 5, "dying": 9, "well": 1})
    assert torch.equal(missing, found.decide(target, (1 - np.eye(3)) * [[1], [5], [9]]))
    for bad in (np.ones((2, 3)), {"ill": 1}, COSTS * np.nan):
        with pytest.raises(ValueError, match="costs must"):
            found.decide(target, bad)


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_sets_cover_where_the_hard_class_grew(level):
    def blurred(logits):
        logits[:, :2] = logits[:, :2] @ [[0.55, 0.45], [0.45, 0.55]]
        return logits

    overall, each = [], []
    for seed in range(15):
        val, labels, target, truth = shifted(
            [0.5, 0.4, 0.05, 0.05], 1200, seed=seed, distort=blurred
        )
        found, rows = ls.estimate(val, labels, target), np.arange(1200)
        overall.append(found.prediction_sets(target, level).numpy()[rows, truth].mean())
        held = found.prediction_sets(target, level, each_class=True).numpy()[rows, truth]
        each.append(np.bincount(truth, held) / np.bincount(truth))
    assert level - 0.01 < np.mean(overall) < level + 0.04
    np.testing.assert_allclose(np.mean(each, 0), level, atol=0.035)


def test_a_saved_estimate_decides_alike(tmp_path):
    val, labels, target, _ = shifted([0.8, 0.2])
    found = ls.estimate(val, labels, target)
    found.save(tmp_path / "saved")
    loaded = ls.Estimate.load(tmp_path / "saved")
    assert torch.equal(loaded.performance(True).figures, found.performance(True).figures)
    assert loaded.threshold(recall=0.9) == found.threshold(recall=0.9)
    assert torch.equal(loaded.prediction_sets(target, 0.97), found.prediction_sets(target, 0.97))


def test_a_recalibrated_estimate_speaks_of_the_changed_model():
    found = ls.estimate(*shifted(separation=1).arrays)
    val, labels, target, truth = shifted(rows=6000, separation=2.5)
    statistics = ls.ShiftStatistics(3, keep_rows=True)
    statistics.update_source(val, labels)
    assert found.performance().accuracy < 0.7
    again = found.recalibrated(statistics)
    assert again.performance().accuracy == pytest.approx(
        (target.argmax(1) == truth).mean(), abs=0.02
    )


def test_without_rows_the_remedy_is_named():
    val, labels, target, _ = shifted()
    statistics = ls.ShiftStatistics(3)
    statistics.update_source(val, labels)
    statistics.update_target(target)
    with pytest.raises(ValueError, match="keep_rows=True"):
        statistics.estimate().performance()


def test_rows_past_one_chunk_get_what_they_get_alone():
    problem = shifted(np.full(40, 1 / 40), 2000, 30_000, separation=3.0)
    sites, few = np.arange(30_000) % 2, slice(29_900, None)
    found = ls.estimate(problem.val, problem.labels, problem.target[:2000], groups=sites[:2000])
    for groups in (None, sites):
        last = problem.target[few], None if groups is None else groups[few]
        whole = found.correct(problem.target, groups)
        assert whole.is_contiguous()
        np.testing.assert_allclose(whole[few], found.correct(*last), atol=1e-12)
        sets = found.prediction_sets(problem.target, groups=groups)
        assert sets[few].equal(found.prediction_sets(last[0], groups=last[1]))
    problem.target[29_950, 3] = np.nan
    with pytest.raises(ls.BadRowError, match="row 29950"):
        found.decide(problem.target, np.ones(40), sites)


@pytest.mark.parametrize("empty", [[], np.array([]), np.zeros((0, 3))])
def test_no_rows_give_no_answers(empty):
    found = ls.estimate(*shifted().arrays)
    assert found.correct(empty).shape == found.prediction_sets(empty).shape == (0, 3)
    assert found.decide(empty, [1, 1, 1]).shape == (0,)
