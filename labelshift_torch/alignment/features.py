"""The features whose means a changed source must share with the target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.numerics import row_centred, row_softmax


@dataclass(frozen=True)
class ChangeFeatures:
    """Of a row of log-likelihoods: u, u², h, h·u and h², with h the row's softmax.

    u is the row less `origin`, over `unit`. The moments of u show a shift or scale of all rows, h
    shows the mix, and their product shows where each class's own rows lie, which tells the two
    apart. `offset` is added before the softmax.
    """

    origin: Tensor
    unit: Tensor
    offset: Tensor

    def __call__(self, table: Tensor) -> list[Tensor]:
        """Five tables [n, k] from log-likelihoods [n, k], in their precision and layout."""
        u = row_centred(table).sub_(self.origin.to(table)).div_(float(self.unit))
        h = row_softmax(u + self.offset.to(table))
        return [u, u * u, h, h * u, h * h]

    def jacobian(self, values: list[Tensor], moves: Tensor) -> Tensor:
        """[5k, k]: how the sum of the rows' features responds as column j moves by moves[:, j].

        `moves` is [n, k], or [n, 1] if all columns move alike.
        """
        u, _, h, hu, hh = values
        classes, h_moves = u.shape[1], h * moves
        sums = [part.sum(0).expand(classes) for part in (moves, u * moves, h_moves)]

        def through_u(own: Tensor, across: Tensor) -> Tensor:
            return own.diag() - across / classes

        def through_h(factor: Tensor) -> Tensor:
            """Of factor = g·h, with g held fixed."""
            return (factor * moves).sum(0).diag() - factor.mT @ h_moves

        blocks = [
            through_u(sums[0], sums[0]),
            2 * through_u(sums[1], u.mT @ moves),
            through_h(h),
            through_h(hu) + through_u(sums[2], h.mT @ moves),
            2 * through_h(hh),
        ]
        return torch.cat(blocks).double() / self.unit


def weighted_sum(weights: Tensor, values: list[Tensor]) -> Tensor:
    """[5k] in float64, from weights [n] and the five tables."""
    return torch.cat([weights @ table for table in values]).double()
