import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics

import labelshift_torch as ls

from ..synthetic import shifted


def measured(truth, predicted):
    return {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "macro_f1": metrics.f1_score(truth, predicted, average="macro"),
        "precision": metrics.precision_score(truth, predicted, average=None),
        "recall": metrics.recall_score(truth, predicted, average=None),
    }


@pytest.mark.parametrize("method", ["auto", "bbse"])
@pytest.mark.parametrize("corrected", [False, True])
def test_figures_are_those_that_labels_would_give(method, corrected, device):
    val, labels, target, truth = shifted(rows=12000, distort=lambda z: 2 * z + [0, 1, 2])
    found = ls.estimate(torch.tensor(val, device=device), labels, target, method)
    predicted = (found.correct(target).numpy() if corrected else target).argmax(1)
    expected = found.performance(corrected)
    for name, value in measured(truth, predicted).items():
        assert torch.as_tensor(getattr(expected, name)).tolist() == pytest.approx(value, abs=0.04)
    joint = metrics.confusion_matrix(truth, predicted, normalize="all").T
    np.testing.assert_allclose(expected.confusion.cpu(), joint, atol=0.01)
    assert float(expected.confusion.trace()) == pytest.approx(expected.accuracy)
    assert expected.auroc is None


@pytest.mark.parametrize("mix", [(0.9, 0.1), (0.6, 0.3, 0.1)])
def test_intervals_cover(mix):
    covered = {}
    for seed in range(30):
        val, labels, target, truth = shifted(mix, 600, 1000, 1.5, seed)
        expected = ls.estimate(val, labels, target, "mlls").performance()
        real = measured(truth, target.argmax(1))
        if len(mix) == 2:
            scores = target[:, 1] - target[:, 0]
            real["auroc"] = metrics.roc_auc_score(truth, scores)
            real["average_precision"] = metrics.average_precision_score(truth, scores)
        for name, value in real.items():
            low, high = (end.numpy() for end in expected.interval(name, 0.8))
            covered.setdefault(name, []).append(np.mean((low <= value) & (value <= high)))
    rates = {name: np.mean(hits) for name, hits in covered.items()}
    assert min(rates.values()) > 0.62, rates
    assert 0.72 < np.mean(list(rates.values())) < 0.92, rates


def test_top_k_rows_in_several_chunks():
    val, labels, target, truth = shifted([0.3] + [0.7 / 299] * 299, 4500, separation=3.5)
    found = ls.estimate(val, labels, target, "mlls")
    assert found.performance().accuracy == pytest.approx(
        (target.argmax(1) == truth).mean(), abs=0.03
    )
    sets = found.prediction_sets(target).numpy()
    assert sets[np.arange(4500), truth].mean() == pytest.approx(0.91, abs=0.03)


@pytest.mark.parametrize(
    ("inputs", "saved"), [("logits", lambda z: z), ("probabilities", lambda z: expit(z).round(2))]
)
def test_a_threshold_meets_its_aim_on_the_target(inputs, saved):
    val, labels, target, truth = shifted([0.9, 0.1], 10000, 20000)
    val, target = (saved(0.7 * (z[:, 1] - z[:, 0]) + 1) for z in (val, target))
    found = ls.estimate(val, labels, target, inputs=inputs)
    for aim in ("precision", "recall"):
        cut = found.threshold(**{aim: 0.8})
        real = {
            name: value[1]
            for name, value in measured(truth, target >= cut).items()
            if name in dir(cut)
        }
        assert real == pytest.approx({"precision": cut.precision, "recall": cut.recall}, abs=0.03)
        assert 0.8 <= getattr(cut, aim) < 0.83


def test_an_aim_out_of_reach_is_said_to_be():
    val, labels = [[1.0, -1.0]] * 100 + [[-1.0, 1.0]] * 100, [0] * 70 + [1] * 100 + [0] * 30
    found = ls.estimate(val, labels, val)
    with pytest.raises(ValueError, match=r"no cut reaches a precision of 0.9 .* best is 0.(69|7)"):
        found.threshold(precision=0.9)
    with pytest.raises(ValueError, match="either precision= or recall="):
        found.threshold(precision=0.9, recall=0.9)
    with pytest.raises(ValueError, match="for two classes"):
        ls.estimate(*shifted().arrays).threshold(recall=0.9)


@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 1, 1], [0, 0, 0]])
def test_a_handful_of_rows_gives_finite_figures(labels):
    found = ls.estimate(4 * np.eye(3) - 1, labels, [[3.0, -1, -1]])
    for expected in (found.performance(), found.performance(True)):
        for name in ("accuracy", "macro_f1", "precision", "recall"):
            low, high = expected.interval(name)
            assert ((low >= 0) & (low <= high) & (high <= 1)).all()
        assert expected.confusion.isfinite().all()
    assert found.prediction_sets([[3.0, -1, -1]]).all()


def test_intervals_widen_with_the_verdict_and_target_labels_settle_them():
    val, labels, target, truth = shifted(rows=3000)
    clean = ls.estimate(val, labels, target).performance().interval()
    target = target + 4 * np.random.default_rng(1).standard_normal(target.shape)
    accuracy = (target.argmax(1) == truth).mean()
    widths = []
    for known in (0, 300):
        few = np.where(np.arange(3000) < known, truth, -1)
        found = ls.estimate(val, labels, target, target_labels=few)
        low, high = found.performance().interval()
        widths.append(high - low)
    assert low < accuracy < high
    assert widths[0] > 3 * (clean[1] - clean[0])
    assert widths[1] < 0.1
    assert found.prediction_sets(target).numpy()[np.arange(3000), truth].mean() > 0.86
    every = ls.estimate(val, labels, target, target_labels=truth).performance()
    assert every.accuracy == pytest.approx(accuracy, abs=1e-6)
