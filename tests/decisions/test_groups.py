import datetime

import numpy as np
import pandas as pd
import pytest
import torch

import labelshift_torch as ls
from labelshift_torch.plots import new_figure

from ..synthetic import distance, gaussian_logits, shifted

VAL, LABELS = shifted(rows=3000, separation=1.5)[:2]


def sites(mixes, rows, seed=0):
    rng = np.random.default_rng(seed)
    truth = np.concatenate([rng.choice(3, rows, p=mix) for mix in mixes])
    return gaussian_logits(rng, truth, 3, 1.5), truth, np.arange(len(mixes)).repeat(rows)


@pytest.mark.parametrize(("concentration", "most"), [(300, 0.95), (1, 1.0)])
def test_small_groups_are_no_worse_than_alone_and_their_intervals_hold(concentration, most):
    mixes = np.random.default_rng(1).dirichlet(concentration * np.array([2, 0.7, 0.3]), 150)
    target, truth, groups = sites(mixes, 40)
    found, errors = ls.estimate(VAL, LABELS, target, groups=groups), []
    for site in range(20):
        alone = ls.estimate(VAL, LABELS, target[groups == site])
        own = np.bincount(truth[groups == site], minlength=3) / 40
        errors.append([distance(one.target_prior, own) for one in (found.groups[site], alone)])
    assert np.mean(errors, 0)[0] < most * np.mean(errors, 0)[1]
    low, high = np.array(
        [[end.tolist() for end in g.interval()] for g in found.groups.values()]
    ).swapaxes(0, 1)
    assert ((low <= mixes) & (mixes <= high)).mean() > 0.87
    assert sum(group.label_shift_test.rejects for group in found.groups.values()) <= 1


def test_each_site_gets_its_own_verdict():
    target, _, groups = sites([[1 / 3] * 3] * 8 + [[0.1, 0.1, 0.8], [1 / 3] * 3], 600, seed=1)
    target[groups == 9] *= 0.3
    found = ls.estimate(VAL, LABELS, target, groups=groups)
    verdicts = [group.verdict for group in found.groups.values()]
    assert verdicts[:9] == ["no_shift"] * 8 + ["label_shift"]
    assert verdicts[9] in ("input_shift", "unexplained")
    assert distance(found.groups[8].target_prior, [0.1, 0.1, 0.8]) < 0.05
    assert "more than the mix changed in 1 of 10 groups" in " ".join(found.report().split())


@pytest.mark.parametrize("method", ["auto", "bbse"])
def test_rows_are_corrected_for_their_own_group_also_from_a_file(method, tmp_path, device):
    target, truth, codes = sites([[0.9, 0.05, 0.05], [0.05, 0.05, 0.9]], 500)
    groups, scores = np.array(["south", "north"])[codes], torch.tensor(target, device=device)
    found = ls.estimate(VAL, LABELS, scores, method, groups=groups)
    found.save(tmp_path / "saved")
    loaded = ls.Estimate.load(tmp_path / "saved", device)
    assert list(loaded.groups) == ["north", "south"]
    assert loaded.report() == found.report()
    groups[0] = "west"
    corrected = loaded.correct(scores, groups)
    torch.testing.assert_close(corrected[:1], found.correct(scores[:1]))
    torch.testing.assert_close(corrected[500:], found.groups["north"].correct(scores[500:]))
    right = (loaded.decide(scores, 1 - np.eye(3), groups).cpu().numpy() == truth)[500:].mean()
    assert loaded.groups["north"].performance(True).accuracy == pytest.approx(right, abs=0.03)
    sets = loaded.prediction_sets(scores, groups=groups)
    assert torch.equal(sets[500:], found.groups["north"].prediction_sets(scores[500:]))
    moved = loaded.relative_to([2, 1, 1]).groups["south"]
    assert moved.weights[0] == pytest.approx(2 * float(moved.target_prior[0]))


@pytest.mark.parametrize(
    "keys",
    [
        ["Nov 2023", "Dec 2023", "Feb 2024"],
        ["31/12/2023", "01/02/2024", "15/02/2024"],
        ["site 2", "site 10", "site 11"],
        [-3, 2, 10],
        [datetime.date(2023, 12, 1), datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)],
        pd.to_datetime(["2023-12-01", "2024-01-01", "2024-02-01"]),
        pd.period_range("2023-12", periods=3, freq="M"),
        pd.Categorical(["low", "mid", "high"], ["low", "mid", "high"], ordered=True),
    ],
)
def test_groups_come_in_their_natural_order(keys):
    target, _, codes = sites(np.eye(3)[::-1], 50)
    groups = pd.Series(keys).iloc[2 - codes]
    found = ls.estimate(VAL[:300], LABELS[:300], target, "bbse", groups=groups)
    assert [int(group.target_prior.argmax()) for group in found.groups.values()] == [0, 1, 2]
    loaded = ls.Estimate.from_state_dict(found.state_dict())
    assert loaded.groups[groups.iloc[0]].target_prior.argmax() == 2
    lines = ls.plot_groups(found, new_figure().gca()).lines
    assert [line.get_ydata().argmax() for line in lines] == [0, 1, 2]


def test_tokens_masks_missing_keys_and_a_class_without_validation_rows():
    target, known = sites([[0.5, 0.5, 0]], 400)[0].reshape(40, 10, 3), LABELS < 2
    groups, mask = ["a"] * 19 + ["b", "padding"] + [None] * 19, np.ones((40, 10), bool)
    mask[20], mask[19, 1:] = False, False
    found = ls.estimate(VAL[known], LABELS[known], target, groups=groups, target_mask=mask)
    frame = found.to_frame()
    assert frame["rows"].groupby("group").first().to_dict() == {"a": 190, "b": 1}
    assert frame["target"].groupby("group").sum().tolist() == pytest.approx([1, 1])
    assert frame.loc["a", "target"].tolist() == pytest.approx([0.5, 0.5, 0], abs=0.12)
    assert found.correct(target, groups).isfinite().all()
    with pytest.raises(ValueError, match="one key for each of the 40 rows"):
        found.correct(target, groups[1:])
