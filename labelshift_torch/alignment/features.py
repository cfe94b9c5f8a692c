"""The features whose means a changed source must share with the target."""

from dataclasses import dataclass

import torch
from torch import Tensor


def centred(table: Tensor) -> Tensor:
    return table - table.mean(1, keepdim=True)


@dataclass(frozen=True)
class Features:
    """Of a row of log-likelihoods: u, u², h, h·u and h², with h the row's softmax.

    u is the row less `origin`, over `unit`. The moments of u show a shift or scale of all rows, h
    shows the mix, and their product shows where each class's own rows lie, which tells the two
    apart. `offset` is added before the softmax.
    """

    origin: Tensor
    unit: Tensor
    offset: Tensor

    def _parts(self, table: Tensor) -> tuple[Tensor, Tensor]:
        u = (centred(table) - self.origin) / self.unit
        return u, (u + self.offset).softmax(1)

    def __call__(self, table: Tensor) -> Tensor:
        """[n, 5k] from log-likelihoods [n, k]."""
        u, h = self._parts(table)
        return torch.cat([u, u * u, h, h * u, h * h], 1)

    def jacobian(self, table: Tensor, weights: Tensor, moves: Tensor) -> Tensor:
        """[5k, k]: how the features' weighted sum responds as column j moves by moves[:, j]."""
        u, h = self._parts(table)
        moves = moves * weights[:, None] / self.unit

        def through_u(factor: Tensor) -> Tensor:
            return (factor * moves).sum(0).diag() - factor.mT @ moves / table.shape[1]

        def through_h(factor: Tensor) -> Tensor:
            return (factor * h * moves).sum(0).diag() - (factor * h).mT @ (h * moves)

        one = torch.ones_like(u)
        return torch.cat(
            [
                through_u(one),
                through_u(2 * u),
                through_h(one),
                through_h(u) + through_u(h),
                through_h(2 * h),
            ]
        )
