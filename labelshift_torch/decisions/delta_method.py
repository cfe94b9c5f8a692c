"""The variance of a figure that is about a mean, over target rows, of some g(row, label).

The unknown labels, and those of the validation rows, scatter around their posteriors. The part of
that scatter which also moves the class shares is magnified, as it is in the estimate of the mix.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.counts import class_counts
from .posteriors import Posteriors


class Spread(NamedTuple):
    noise: Tensor  # [K] the variance of a mean, for each unit of squared scatter in a class's rows
    mix_variance: Tensor  # [K]

    def excess(self, scatter: Tensor) -> Tensor:
        """What the shares' variance adds to their `scatter` [K], for each unit of it squared."""
        scatter = scatter.clamp(min=1e-30)
        return (self.mix_variance / scatter - 1).clamp(min=0) / scatter


def label_variances(
    target: Posteriors, corrected: bool, gradients: Tensor, spread: Spread
) -> Tensor:
    """Of three overall figures and two for each class [3 + 2K], from their gradients [5, 2, K].

    A gradient is in the share of each class's rows that are predicted right, and of all its rows.
    """
    classes, rows = len(spread.noise), 0
    on_right, on_class = gradients[:3, 0].mT, gradients[:3, 1].mT  # [K, 3]
    overall, with_shares = on_class.new_zeros(3), torch.zeros_like(on_class)
    scatter, right_scatter = on_class.new_zeros(2, classes)
    for chunk in target.sample:
        posterior, predicted = chunk.posterior, chunk.predicted[corrected]
        noisy = posterior * spread.noise
        total, own = noisy.sum(1, keepdim=True), chunk.chance_of(predicted)[:, None]
        own_noisy, bonus = own * spread.noise[predicted, None], on_right[predicted]
        mean = posterior @ on_class + bonus * own
        first = noisy @ on_class + bonus * own_noisy
        second = noisy @ on_class**2 + own_noisy * bonus * (bonus + 2 * on_class[predicted])
        overall += (second - 2 * mean * first + mean**2 * total).sum(0)
        with_shares += on_class * noisy.sum(0)[:, None] - noisy.mT @ mean
        with_shares -= posterior.mT @ (first - mean * total)
        with_shares.index_add_(0, predicted, bonus * own_noisy)
        indicators = noisy + posterior * (posterior * total - 2 * noisy)
        scatter += indicators.sum(0)
        right_scatter += class_counts(predicted, classes, indicators.gather(1, predicted[:, None]))
        rows += len(posterior)
    overall, with_shares, scatter, right = (
        part / rows for part in (overall, with_shares, scatter, right_scatter)
    )
    excess, missed = spread.excess(scatter), scatter - right
    # The shares sum to 1, so each one's scatter is partly the others'.
    apart = 1 - scatter / scatter.sum().clamp(min=1e-30)
    overall = overall + (excess * apart) @ with_shares**2
    if_right, if_missed = gradients[3:].sum(1), gradients[3:, 1]
    each = if_right**2 * right + if_missed**2 * missed
    each += (if_right * right + if_missed * missed) ** 2 * excess
    return torch.cat([overall, each.flatten()])


def ranking_variances(chances: Tensor, gradients: Tensor, spread: Spread) -> Tensor:
    """Of figures [F] of two classes, from their `gradients` [F, rows] in each row's label."""
    others = 1 - chances
    scatter = (
        chances * others * (spread.noise[1] * others + spread.noise[0] * chances) / len(others)
    )
    return gradients**2 @ scatter + (gradients @ scatter) ** 2 * spread.excess(scatter.sum())[1]
