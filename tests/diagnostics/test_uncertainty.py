import numpy as np
import pytest
import torch
from scipy import stats

import labelshift_torch as ls
from labelshift_torch.diagnostics.intervals import critical_value, score_interval

from ..synthetic import gaussian_logits, shifted


def overconfident(logits):
    return 3 * logits + np.linspace(-2, 2, logits.shape[1])


@pytest.mark.parametrize("method", ["bbse", "mlls", "auto", "mmd"])
def test_intervals_cover_at_their_level(method):
    hits = []
    for seed in range(50):
        mix = np.random.default_rng(seed).dirichlet([1] * 6)
        problem = shifted(mix, 600, seed=seed + 100, distort=overconfident)
        low, high = map(np.asarray, ls.estimate(*problem.arrays, method).interval(0.9))
        hits.append((low <= mix) & (mix <= high))
    assert 0.85 <= np.mean(hits) <= 0.96


def test_weight_intervals_count_the_noise_of_a_sampled_source_mix():
    source, mix, hits = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.3, 0.5]), []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        labels, target_labels = rng.choice(3, 400, p=source), rng.choice(3, 4000, p=mix)
        val, target = (gaussian_logits(rng, y, 3, 3.5) for y in (labels, target_labels))
        found = ls.estimate(val, labels, target, "bbse")
        low, high = map(np.asarray, found.interval(0.9, of="weights"))
        hits.append((low <= mix / source) & (mix / source <= high))
    assert 0.85 <= np.mean(hits) <= 0.96


@pytest.mark.parametrize("count", [0, 3, 40, 50])
def test_without_classifier_noise_it_is_wilsons_interval(count):
    found = score_interval(
        torch.tensor(count / 50).double(), torch.tensor(0), 1 / 50, critical_value(0.9)
    )
    expected = stats.binomtest(count, 50).proportion_ci(0.9, "wilson")
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_a_level_must_be_a_probability():
    with pytest.raises(ValueError, match="between 0 and 1"):
        ls.estimate(*shifted().arrays).interval(90)


def test_the_bound_holds_and_like_the_error_falls_as_the_root_of_the_rows():
    sizes, errors, bounds = (3000, 12_000, 48_000), [], []
    for rows in sizes:
        problems = (shifted(rows=rows, seed=seed, distort=overconfident) for seed in range(20))
        found = [ls.estimate(*problem.arrays, "bbse") for problem in problems]
        errors.append([np.linalg.norm(f.weights.numpy() - [1.8, 0.9, 0.3]) for f in found])
        bounds.append([f.error_bound(0.9) for f in found])
    assert (np.array(errors) < bounds).all()
    for values in (errors, bounds):
        assert -0.8 < np.polyfit(np.log(sizes), np.log(np.mean(values, 1)), 1)[0] < -0.35
    assert np.mean(bounds[-1]) < 0.5


@pytest.mark.parametrize("method", ["bbse", "auto"])
@pytest.mark.parametrize(
    ("rows", "target_rows", "side"), [(90, 9000, "validation"), (9000, 90, "target")]
)
def test_the_report_asks_for_the_scarcer_rows(method, rows, target_rows, side):
    found = ls.estimate(*shifted(rows=rows, target_rows=target_rows).arrays, method)
    assert f"More {side} rows" in found.report()


def test_the_report_tells_no_shift_from_label_shift_from_other_shift():
    val, labels, target, _ = shifted()
    assert "No sign of it" in str(ls.estimate(val, labels, shifted([1 / 3] * 3, seed=1).target))
    report = str(ls.estimate(val, labels, target, class_names=["cat", "dog\x1b[2J", "50% $x$"]))
    for words in ("Yes (p", "It can (p", "dog\\x1b[2J", "50% $x$"):
        assert words in report
    assert "the inputs changed too" in str(ls.estimate(val, labels, target / 2))


def test_the_report_of_many_classes_lists_those_that_moved_most():
    mix = np.r_[np.full(149, 0.7 / 149), 0.3]
    lines = str(ls.estimate(*shifted(mix, 3000, separation=4).arrays, "bbse")).splitlines()
    listed = [line.split()[0] for line in lines if line[:1].isdigit() and "  " in line]
    assert listed[0] == "149" and len(listed) == 30
