"""Classifier outputs with a known class mix."""

from typing import NamedTuple

import numpy as np

METHODS = ["bbse", "bbse-hard", "rlls", "kl", "mlls", "auto", "mmd", "adversarial", "classifier"]


class Problem(NamedTuple):
    val: np.ndarray
    labels: np.ndarray
    target: np.ndarray
    target_labels: np.ndarray

    @property
    def arrays(self):
        return self.val, self.labels, self.target

    @property
    def mix(self):
        return np.bincount(self.target_labels, minlength=self.val.shape[1]) / len(self.target)


def gaussian_logits(rng, labels, classes, separation=2.0):
    """Exactly calibrated for an even mix."""
    features = rng.standard_normal((len(labels), classes))
    features[np.arange(len(labels)), labels] += separation
    return separation * features


def shifted(mix=(0.6, 0.3, 0.1), rows=1500, target_rows=None, separation=2.0, seed=0, distort=None):
    """An even validation set, and a target drawn from `mix`."""
    rng, classes = np.random.default_rng(seed), len(mix)
    labels = np.arange(rows) % classes
    target_labels = rng.choice(classes, target_rows or rows, p=mix)
    val, target = (gaussian_logits(rng, y, classes, separation) for y in (labels, target_labels))
    if distort:
        val, target = distort(val), distort(target)
    return Problem(val, labels, target, target_labels)


def distance(first, second):
    """Total variation."""
    first, second = (np.asarray(x.cpu() if hasattr(x, "cpu") else x) for x in (first, second))
    return np.abs(first - second).sum() / 2
