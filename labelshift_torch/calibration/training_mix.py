"""The class mix that a model behaves as if it was trained on."""

import torch
from torch import Tensor

from ..core.counts import class_counts
from ..core.rows import Rows

STEPS = 6  # more overstated a 50:1 mix fivefold, since the slowest modes are mostly noise
LEAST_SPREAD = 0.4  # of the log shares; models trained on even CIFAR mixes show up to 0.3


def unevenness(counts: Tensor) -> Tensor:
    """Pearson's χ² against an even mix, over its mean: 0 if balanced by design, 1 if by chance."""
    return counts.var() / counts.mean()


def is_balanced(counts: Tensor) -> bool:
    """Whether the classes' rows [K] are as even as those of an even population."""
    return bool(counts.min() > 0 and unevenness(counts) < _chance(len(counts), 4))


def _chance(classes: int, deviations: float) -> float:
    """A χ² over its mean, when it is that many standard deviations high."""
    return 1 + deviations * (2 / (classes - 1)) ** 0.5


def implied_mix(rows: Rows, design_effect: float = 1.0) -> Tensor | None:
    """The model's own mix [K], if it plainly is not that of the balanced validation `rows`.

    A model's mean prediction over its training mix is that mix, which makes it a fixed point.
    """
    assert rows.labels is not None
    counts, probs = rows.label_counts(), rows.values.double().exp()
    classes = len(counts)
    ones = counts.new_ones(len(rows))
    predicted, own = rows.column_sums(probs, ones), rows.at_labels(probs)
    # Of each class's predicted count: the larger of what the model claims and what its errors show.
    squares = rows.column_sums(probs**2, ones)
    hits = class_counts(rows.labels, classes, own)
    shown = squares - hits**2 / counts - (predicted - hits) ** 2 / (len(rows) - counts)
    # The labels are fixed, so their variance counts only as far as the predictions follow them.
    unexplained = (predicted - squares) / (predicted * (1 - predicted / len(rows)) + 1e-12)
    claimed = (predicted - squares) * (1 - unexplained)
    variance = design_effect * torch.maximum(claimed, shown) + 0.5
    if ((predicted - counts) ** 2 / variance).mean() < _chance(classes, 2):
        return None
    mix = counts / len(rows)
    for _ in range(STEPS):  # with a quarter of a row for each class, so that none dies out
        mix = rows.column_sums(probs, (mix / counts)[rows.labels]) + 0.25 / len(rows)
        mix = mix / mix.sum()
    return mix if mix.log().std(correction=0) > LEAST_SPREAD else None
