"""The two shift tests for many groups at once, as χ² tests of each group's mean features."""

from itertools import chain

import torch
from torch import Tensor

from ..core import squares
from ..core.numerics import row_centred
from ..core.rows import DENSE_CLASSES, Rows
from ..diagnostics.output_features import LOWEST, confidence, squashed
from ..diagnostics.shift_tests import ShiftTest
from .group_mixes import GroupedRows, GroupMixes, Information
from .posteriors import Posteriors

COMPONENTS = 6
RIDGE = 1e-3  # keeps the map small for classes that look alike
POOLED_ROWS = 10  # a class's covariance borrows this many rows from that of all classes


def _adjusted(p_values: Tensor) -> Tensor:
    """Benjamini and Hochberg's, so that a thousand groups do not bring ten false alarms."""
    falling, order = p_values.sort(descending=True)
    ranks = torch.ones_like(falling).cumsum(0).flip(0)
    return (falling * len(falling) / ranks).cummin(0).values[order.argsort()]


def _tests(
    statistic: Tensor, degrees: int, variance: Tensor, validation: int, sizes: Tensor
) -> list[ShiftTest]:
    """`variance` [G] is that of a group's mean, for features of variance 1."""
    p_value = torch.special.gammaincc(torch.full_like(statistic, degrees / 2), statistic / 2)
    distance = ((statistic - degrees).clamp(min=0) * variance).sqrt()
    columns = _adjusted(p_value), statistic / degrees, distance, sizes.long()
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [ShiftTest(p, ratio, far, validation, size) for p, ratio, far, size in rows]


def _mean_variance(
    mixes: Tensor, counts: Tensor, sizes: Tensor, effects: tuple[float, float]
) -> Tensor:
    return effects[0] * (mixes**2 / counts.clamp(min=1)).sum(-1) + effects[1] / sizes.clamp(min=1)


def shift_tests(
    rows: GroupedRows, validation: Posteriors, source_prior: Tensor, effects: tuple[float, float]
) -> list[ShiftTest]:
    """Is a group's mean posterior that of the validation classes in the mix `source_prior`?"""
    counts = validation.rows.label_counts()
    weights = (source_prior / counts).where(counts > 0, 0)
    weights = weights / (weights @ counts)
    expected = torch.stack([weights[part.labels] @ part.posterior for part in validation]).sum(0)
    sizes = rows.sizes.clamp(min=1)
    seen = rows.pooled_sums / sizes[:, None]
    # On the square-root scale, a rare class's variance does not depend on its share.
    moves = 2 * (seen.sqrt() - expected.sqrt())
    information = Information.of(validation)
    moves = information.along(moves, torch.ones_like(counts))
    variance = _mean_variance(source_prior, counts, sizes, effects)
    statistic = (moves**2 / information.efficiency).sum(1) / variance
    return _tests(statistic, moves.shape[1], variance, len(validation), rows.sizes)


def label_shift_tests(
    rows: GroupedRows,
    target: Posteriors,
    validation: Posteriors,
    mixes: GroupMixes,
    effects: tuple[float, float],
) -> list[ShiftTest]:
    """Are a group's outputs, in the mean, those of the validation classes in the group's mix?"""
    assert target.rows.labels is not None and validation.rows.labels is not None
    groups, labels, mix = target.rows.labels, validation.rows.labels, mixes.rows_mix
    features = squashed(_features(validation, target))
    source, seen = features.split([len(labels), len(groups)])
    counts, sizes = validation.rows.label_counts(), rows.sizes

    def totals(places: Tensor, values: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, *values.shape[1:]).index_add_(0, places, values)

    def class_means(values: Tensor) -> Tensor:
        return totals(labels, values, len(counts)) / counts.clamp(min=1)[:, None]

    sums = totals(groups, seen, len(mix))
    if rows.values.shape[1] == len(counts) <= DENSE_CLASSES:
        # Less the linear map of the posteriors that has the same class means, the mix drops out.
        posteriors = torch.cat([chunk.posterior for chunk in validation])
        confusion = class_means(posteriors)
        gram = squares.plus_diagonal(confusion.mT @ confusion, RIDGE)
        slopes = torch.linalg.solve(gram, confusion.mT @ class_means(source))
        source, sums = source - posteriors @ slopes, sums - rows.pooled_sums @ slopes
    means = class_means(source)
    within = source - means[labels]
    products = within[:, :, None] * within[:, None]
    common = products.sum(0) / (len(labels) - (counts > 0).sum()).clamp(min=1)
    covariances = totals(labels, products, len(counts)) + POOLED_ROWS * common
    covariances /= (counts + POOLED_ROWS - 1)[:, None, None]

    variance = _mean_variance(mix, counts, sizes, effects)
    centre = mix @ means
    misses = sums / sizes.clamp(min=1)[:, None] - centre
    apart = (means - centre[:, None]) * mixes.variance.sqrt()[..., None]
    noise = torch.tensordot(mix * variance[:, None], covariances, 1) + apart.mT @ apart
    diagonal = noise.diagonal(0, 1, 2)
    diagonal += 0.02 * diagonal.mean(1, keepdim=True) + 1e-10  # the features are nearly collinear
    statistic = torch.linalg.vecdot(misses, torch.linalg.solve(noise, misses))
    return _tests(statistic, misses.shape[1], variance, len(labels), sizes)


def _features(validation: Posteriors, target: Posteriors) -> Tensor:
    """How sure each row is, and its log-posteriors' first principal components."""
    parts, axes = [], None
    for chunk in chain(validation, target):
        logs = chunk.posterior.log().clamp(min=LOWEST)
        centred, classes = row_centred(logs), logs.shape[1]
        if axes is None:
            spread = centred - centred.mean(0)
            axes = torch.linalg.svd(spread, full_matrices=False).Vh[: min(COMPONENTS, classes - 1)]
        parts.append(
            torch.cat([confidence(Rows(logs, classes), chunk.posterior), centred @ axes.mT], 1)
        )
    return torch.cat(parts)
