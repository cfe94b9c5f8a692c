"""Which classes' shares the classifier cannot tell apart."""

import torch
from torch import Tensor

from ..core import squares

PARTNERS = 3


def lookalike_groups(covariance: Tensor, mix: Tensor, ideal_variance: Tensor) -> list[list[int]]:
    """Groups of classes whose shares trade against each other, from an estimate's covariance.

    A class is in one if its share is uncertain by a quarter of `mix`, and the classifier is the
    cause: a perfect one, with `ideal_variance`, would be three times surer.
    """
    variance = squares.diagonal(covariance)
    unsure = ((variance > (mix / 4) ** 2) & (variance > 9 * ideal_variance)).nonzero()[:, 0]
    if covariance.ndim == 1:
        return [unsure.tolist()] if len(unsure) else []
    # How much of each unsure class's error goes to each other class; these add up to 1.
    traded = -covariance[unsure] / variance[unsure, None]
    shares, partners = traded.topk(min(PARTNERS, len(mix) - 1))
    chosen = torch.where(shares >= shares[:, :1] / 2, partners, partners[:, :1])
    groups: list[set[int]] = []
    for own, others in zip(unsure.tolist(), chosen.tolist(), strict=True):
        group = {own, *others}
        touching = [other for other in groups if other & group]
        groups = [other for other in groups if not other & group] + [group.union(*touching)]
    return sorted(sorted(group) for group in groups)
