"""Classes go by name wherever names exist, at every entry point."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import labelshift_torch as ls

from ..synthetic import shifted

NAMES = np.array(["plane", "car", "bird"])
VAL, LABELS, TARGET, TRUTH = shifted(rows=600)
PRIOR = {"bird": 1, "car": 2, "plane": 3}


def frame(scores, names=NAMES, order=None):
    return pd.DataFrame(scores, columns=names).iloc[:, order or slice(None)]


def weights(*arrays, **options):
    return ls.estimate(*arrays, method="bbse", **options).weights


def same(found, expected):
    torch.testing.assert_close(found, expected)


def test_an_estimate_keeps_its_names_through_a_file(tmp_path):
    named = ls.estimate(frame(VAL), NAMES[LABELS], frame(TARGET, order=[2, 0, 1]), "mlls", PRIOR)
    named.save(tmp_path / "saved")
    plain = ls.estimate(VAL, LABELS, TARGET, "mlls", [3, 2, 1])
    for found in (named, ls.Estimate.load(tmp_path / "saved")):
        assert found.class_names == list(NAMES)
        assert "plane" in found.report()
        same(found.weights, plain.weights)
        same(found.correct(frame(TARGET, order=[1, 2, 0])), plain.correct(TARGET))
        other = pd.Series([5, 3, 2], NAMES).sort_index()
        same(found.relative_to(other).weights, plain.relative_to([5, 3, 2]).weights)


def test_the_tracker_keeps_its_names_through_its_state():
    named = ls.PriorTracker(frame(VAL), NAMES[LABELS], PRIOR)
    named, plain = (
        named.from_state_dict(named.state_dict()),
        ls.PriorTracker(VAL, LABELS, [3, 2, 1]),
    )
    named.update(frame(TARGET, order=[2, 0, 1]))
    plain.update(TARGET)
    same(named.correct(frame(TARGET, order=[1, 0, 2])), plain.correct(TARGET))
    started = ls.PriorTracker.from_estimate(ls.estimate(frame(VAL), LABELS, TARGET, "mlls"))
    assert named.class_names == started.class_names == list(NAMES)


def test_statistics_match_every_batch_and_refuse_to_merge_other_orders():
    statistics = ls.ShiftStatistics(3)
    for rows, order in ((slice(1), None), (slice(1, None), [2, 1, 0])):
        statistics.update_source(frame(VAL[rows], order=order), NAMES[LABELS[rows]])
        statistics = ls.ShiftStatistics.from_state_dict(statistics.state_dict())
    other, named = ls.ShiftStatistics(3), ls.ShiftStatistics(3, class_names=NAMES)
    for shard in (other, named):
        shard.update_target(frame(TARGET, order=[1, 0, 2]))
    with pytest.raises(ValueError, match="class_names"):
        statistics.merge(other)
    with pytest.raises(ValueError, match="class_names"):
        statistics.merge(named).estimate(class_names=NAMES[::-1])
    same(statistics.estimate().weights, weights(VAL, LABELS, TARGET))


def test_correct_and_the_tests_go_by_name():
    same(ls.correct(frame(TARGET), PRIOR, {"car": 1}), ls.correct(TARGET, [3, 2, 1], [0, 1, 0]))
    named = frame(VAL), NAMES[LABELS], frame(TARGET, order=[2, 0, 1])
    assert ls.detect_shift(*named, PRIOR) == ls.detect_shift(VAL, LABELS, TARGET, [3, 2, 1])
    assert ls.check_label_shift(*named) == ls.check_label_shift(VAL, LABELS, TARGET)


@pytest.mark.parametrize(
    ("columns", "labels", "class_names"),
    [
        (NAMES, pd.Series(NAMES[LABELS], dtype="category"), None),
        (NAMES, NAMES[LABELS].astype("S"), None),
        (None, pd.Categorical.from_codes(LABELS, NAMES), None),
        (None, np.array(list("abc"))[LABELS], None),
        (None, pd.Series(LABELS, dtype="Int64"), None),
        (None, LABELS.astype(str), None),
        (None, NAMES[LABELS].tolist(), dict(enumerate(NAMES))),
        (None, NAMES[LABELS], {"2": "bird", "0": "plane", "1": "car"}),
        (None, NAMES[LABELS], {"bird": 2, "plane": 0, "car": 1}),
        (None, LABELS + 1, [1, 2, 3]),
        (None, LABELS, ["1", "2", "3"]),
        (None, LABELS, ["0", "2", "1"]),
        ([1, 2, 3], LABELS + 1, None),
        ([30, 10, 20], torch.tensor([30, 10, 20])[LABELS], None),
        (["p1", "p2", "p3"], LABELS, None),
        (["p0", "p1", "p2"], NAMES[LABELS], NAMES),
        ([f"prob_{name}" for name in NAMES], NAMES[LABELS], None),
        ([f"{name} score" for name in NAMES], NAMES[LABELS], None),
    ],
)
def test_labels_in_every_spelling(columns, labels, class_names):
    found = weights(frame(VAL, columns), labels, frame(TARGET, columns), class_names=class_names)
    same(found, weights(VAL, LABELS, TARGET))


def test_numbered_columns_go_in_the_order_of_their_numbers():
    val, labels, target, _ = shifted(np.arange(1, 13) / 78, 600)
    names = [f"LABEL_{k}" for k in range(12)]
    text_order = (frame(scores, names)[sorted(names)] for scores in (val, target))
    found = ls.estimate(next(text_order), labels, next(text_order), "bbse")
    assert found.class_names == names
    same(found.weights, weights(val, labels, target))


@pytest.mark.parametrize("names", [[False, True], ["no", "yes"]])
def test_one_score_with_two_names(names):
    val, labels, target, _ = shifted([0.8, 0.2], 300)
    val, target, spelt = val[:, 1] - val[:, 0], target[:, 1] - target[:, 0], np.array(names)[labels]
    found = weights(val, spelt, target, train_prior={names[1]: 1, names[0]: 3})
    same(found, weights(val, labels, target, train_prior=[3, 1]))


def test_target_labels_may_be_names_with_gaps():
    few = np.where(np.arange(600) < 50, TRUTH, -1)
    expected = ls.estimate(VAL, LABELS, TARGET, "mlls", target_labels=few).weights
    for labels in (pd.Series(NAMES[TRUTH]), pd.Series(TRUTH), pd.Series(TRUTH, dtype="Int64")):
        found = ls.estimate(
            frame(VAL), LABELS, TARGET, "mlls", target_labels=labels.where(few >= 0)
        )
        same(found.weights, expected)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((VAL, NAMES[LABELS], TARGET), {}, "class_names="),
        ((frame(VAL), np.array(["plane", "car", "fish"])[LABELS], TARGET), {}, "row 2 .*'fish'"),
        ((frame(VAL), LABELS, frame(TARGET, ["plane", "car", "age"])), {}, "has the columns"),
        ((frame(VAL), LABELS, frame(TARGET).assign(age=1)), {}, "has the columns"),
        ((frame(VAL, order=[1, 0, 2]), LABELS, TARGET), {"class_names": NAMES}, "or neither"),
        ((VAL, LABELS, TARGET), {"train_prior": pd.Series(PRIOR)}, "class_names="),
        ((frame(VAL), LABELS, TARGET), {"train_prior": PRIOR | {"fish": 1}}, "'fish'"),
        ((VAL, VAL > 0, TARGET), {}, "multi-label"),
        ((VAL, [[0], [1, 2]] * 300, TARGET), {}, "multi-label"),
        ((1 / (1 + np.exp(-VAL)), LABELS, TARGET), {"inputs": "probabilities"}, "Multi-label"),
        ((VAL, np.eye(3)[LABELS], TARGET), {}, "one-hot"),
    ],
)
def test_doubt_stops_with_its_cause(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        weights(*arrays, **options)


@pytest.mark.parametrize("columns", [slice(None), 1])
def test_probabilities_rounded_past_their_ends(columns):
    val, labels, target, _ = shifted([0.8, 0.2], 300, separation=4)
    val, target = (softmax(scores, 1).round(3)[:, columns] for scores in (val, target))
    past = (p + 1e-6 * (p == 1) - 1e-6 * (p == 0) for p in (val, target))
    found = ls.estimate(next(past), labels, next(past), "mlls", inputs="probabilities")
    expected = ls.estimate(val, labels, target, "mlls", inputs="probabilities")
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-4, rtol=0)
