import numpy as np
import pytest
import torch
from scipy import stats

from labelshift_torch.experiments import dirichlet, knock_out, long_tail, resample, tweak_one
from labelshift_torch.experiments.datasets import load_digits
from labelshift_torch.experiments.splits import accuracy_under, split


def test_mixes_follow_their_definitions():
    assert tweak_one(3, 0.8, label=1).tolist() == pytest.approx([0.1, 0.8, 0.1])
    assert knock_out(3, 0.5, label=2).tolist() == pytest.approx([0.4, 0.4, 0.2])
    assert long_tail(3, 4).tolist() == pytest.approx([4 / 7, 2 / 7, 1 / 7])
    shares = [float(dirichlet(4, 0.5, seed)[0]) for seed in range(400)]
    assert stats.kstest(shares, stats.beta(0.5, 1.5).cdf).pvalue > 0.01
    assert dirichlet(10, 1e-5).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: tweak_one(3, 1.5), "rho"),
        (lambda: tweak_one(3, 0.5, label=3), "label"),
        (lambda: dirichlet(3, 0), "alpha"),
        (lambda: knock_out(1, 0.5), "num_classes"),
        (lambda: long_tail(3, float("nan")), "ratio"),
        (lambda: resample([0, 0, 1], [1, 1, 1]), "class 2"),
        (lambda: resample([0, 1], [1, 1], rows=0), "rows"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises(ValueError, match=name):
        call()


def test_resample_repeats_rows_only_when_it_must(device):
    labels = torch.arange(300, device=device) % 3
    largest = resample(labels, [0.5, 0.5 - 0.125, 0.125])
    assert largest.device == device
    assert labels[largest].bincount().tolist() == [100, 75, 25]
    assert len(largest.unique()) == len(largest)
    rows = resample(labels, [0.75, 0.25, 0], rows=400)
    assert labels[rows].bincount().tolist() == [300, 100]
    assert set(rows.bincount(minlength=300)[labels == 0].tolist()) == {3}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("source", [None, long_tail(10, 20), tweak_one(10, 1.0)])
def test_splits_share_no_image_and_keep_every_class(seed, source):
    data = load_digits(noise=0.5)
    splits = split(data, seed, source)
    target = splits.draw_target(data, tweak_one(10, 0.9), 5000, seed)
    parts = (splits.train, splits.validation, target, splits.held_out)
    images = [set(rows // data.copies) for rows in parts]
    assert len(set.union(*images)) == sum(map(len, images))
    assert all(len(set(data.labels[rows])) == 10 for rows in parts)
    if source is not None:
        mix = np.bincount(data.labels[splits.train]) / len(splits.train)
        assert mix == pytest.approx(source.numpy(), abs=0.09 if source.min() == 0 else 0.005)


def test_accuracy_under_a_mix_equals_that_on_rows_of_the_mix():
    labels, predictions = np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1])
    rows = [0, 1] * 3 + [2, 3]
    expected = (predictions[rows] == labels[rows]).mean()
    assert accuracy_under(np.array([0.75, 0.25]), predictions, labels) == expected
