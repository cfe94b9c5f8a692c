"""What the two tests see of a classifier's outputs."""

import torch
from torch import Tensor

from ..core.inputs import IMPOSSIBLE
from ..core.numerics import stacked_rows, top_two
from ..core.rows import Rows

LOWEST = -30.0  # an exact zero must not drown the other log-probabilities
FEWEST_DISTINCT = 100


def pooled(source: Rows, target: Rows) -> Rows:
    """The source rows, then the target rows, as float32 with no labels."""
    classes = None
    if source.classes is not None and target.classes is not None:
        classes = torch.cat([source.classes, target.classes])
    values = stacked_rows([source.values.float(), target.values.float()])
    return Rows(values.clamp_(min=_floor(source, target)), source.num_classes, classes)


def _floor(*sides: Rows) -> float:
    """Where one side was saved with fewer decimals, both are read only as finely as that one."""
    steps = [LOWEST] * len(sides)
    for index, side in enumerate(sides):
        if side.values.amin() <= IMPOSSIBLE:
            steps[index] = float(side.values.where(side.values > IMPOSSIBLE, 0).amin())
    return LOWEST if max(steps) - min(steps) < 1 else max(LOWEST, min(max(steps) + 2, -3))


def mean_output(rows: Rows) -> Tensor:
    """The mean probabilities [K], with one uniform row added so that none is 0."""
    sums = rows.column_sums(rows.values.exp(), rows.values.new_ones(len(rows)))
    return (sums + 1 / rows.num_classes) / (len(rows) + 1)


def class_sums(rows: Rows, table: Tensor, place: Tensor, scale: Tensor, width: int) -> Tensor:
    """[n, width]: class k's entry of `table`, times scale[k], is added to column place[k]."""
    sums = table.new_zeros(len(rows), width)
    if rows.classes is None:
        return sums.index_add_(1, place, table * scale)
    classes, level = rows.classes.long(), table[:, -1:]
    sums.scatter_add_(1, place[classes], (table[:, :-1] - level) * scale[classes])
    return sums.addcmul_(level, table.new_zeros(width).index_add_(0, place, scale))


def confidence(rows: Rows, probs: Tensor) -> Tensor:
    """[n, 4]: how sure each output is, whichever class it names. Corruption changes this first."""
    values = rows.values
    best, second = top_two(values)
    entropy = -torch.linalg.vecdot(probs, values)
    return torch.stack([best.exp(), entropy, best - second, values.mean(1)]).mT


def squashed(features: Tensor) -> Tensor:
    """Standardised and bounded, so that a mean over few rows is near normal."""
    centred = features - features.mean(0)
    spread = centred.square().mean(0).sqrt()
    # This is tanh(centred / 2 spread), which torch itself works out several times more slowly.
    return centred.div_(spread + 5e-5).sigmoid_().sub_(0.5).mul_(2).double()


def whitener(covariance: Tensor, ridge: float) -> Tensor:
    """W with Wᵀ covariance W ≈ I; directions with next to no variance are damped by `ridge`."""
    variances, axes = torch.linalg.eigh(covariance)
    return axes / (variances.clamp(min=0) + ridge * variances.mean() + 1e-12).sqrt()


def distinct_target_rows(rows: Rows, num_source: int) -> float:
    """How many independent rows the target is worth, if it was drawn with repeats from a pool.

    An output that the source has too is no repeat: the classifier has few distinct outputs.
    Repeats never count for less than a hundred rows, so that a stuck input is still noticed.
    """
    mixer = torch.arange(1, rows.values.shape[1] + 1, device=rows.values.device).double().sqrt()
    keys = (rows.values * mixer).sum(1).view(torch.int64)  # which sort sooner than floats
    values, counts = keys[num_source:].unique(return_counts=True)
    total, pairs = len(rows) - num_source, 0
    if len(values) < total:
        values, counts = values[counts > 1], counts[counts > 1]
        pairs = int((counts * (counts - 1))[~torch.isin(values, keys[:num_source])].sum())
    return max(total**2 / (total + pairs), min(total, FEWEST_DISTINCT))
