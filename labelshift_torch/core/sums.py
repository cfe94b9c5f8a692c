"""Sums of probability vectors by class, and the noise that they imply."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .counts import class_counts

RUNS = 16


def add_rows(totals: Tensor, labels: Tensor, vectors: Tensor) -> None:
    if vectors.stride(-1) == 1 or vectors.ndim == 1:
        totals.index_add_(0, labels, vectors)
    else:  # narrow rows are laid out column by column, and are summed that way
        columns = totals.new_zeros(totals.shape[::-1])
        totals += columns.scatter_add_(1, labels.expand(len(columns), -1), vectors.mT).mT


@dataclass
class Sums:
    """All that the confusion-matrix methods need, in float64 and in memory fixed by the classes.

    Row y of `first` sums the vectors of the source rows labelled y, and `second` their squares.
    One extra last row takes masked rows, so that an update needs no host synchronisation.
    """

    first: Tensor  # [K + 1, K]
    second: Tensor  # [K + 1, K]
    target: Tensor  # [K]

    @classmethod
    def zeros(cls, num_classes: int, device: torch.device) -> "Sums":
        first = torch.zeros(num_classes + 1, num_classes, dtype=torch.float64, device=device)
        return cls(first, torch.zeros_like(first), first.new_zeros(num_classes))

    def add_source(self, vectors: Tensor, labels: Tensor) -> None:
        """`vectors` [n, K] are float64, and are overwritten."""
        add_rows(self.first, labels, vectors)
        add_rows(self.second, labels, vectors.mul_(vectors))

    def add_target(self, vectors: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            vectors = vectors.where(mask[:, None], 0)
        if vectors.is_cpu and vectors.stride(1) == 1:  # in runs, which threads keep in their cache
            whole = len(vectors) // RUNS * RUNS
            runs = vectors[:whole].view(RUNS, whole // RUNS, len(self.target)).sum(1)
            vectors = torch.cat([runs, vectors[whole:]])
        self.target += vectors.sum(0)

    def add_predictions(
        self, predicted: Tensor, labels: Tensor | None, mask: Tensor | None
    ) -> None:
        """Add rows as the one-hot vectors of their `predicted` classes [n]."""
        if labels is None:
            self.target += class_counts(predicted, len(self.target), mask)
            return
        cells, ones = labels * len(self.target) + predicted, self.target.new_ones(len(labels))
        for totals in (self.first, self.second):
            totals.view(-1).index_add_(0, cells, ones)

    def merge(self, other: "Sums") -> None:
        for name, total in vars(self).items():
            total += getattr(other, name).to(total.device)

    def copy(self) -> "Sums":
        return Sums(self.first.clone(), self.second.clone(), self.target.clone())


def pooled_covariance(variances: Tensor, weights: Tensor) -> Tensor:
    """Σ_y weights[..., y] Cov(p | y), from only the diagonals `variances` [classes, K].

    Each covariance is completed as that of independent scores held to a fixed sum,
    diag(u) − u uᵀ / Σu, which is the most uncertain choice that has the given diagonal.
    """
    tiny = torch.finfo(variances.dtype).tiny
    spread = variances
    for _ in range(30):
        share = spread / spread.sum(1, keepdim=True).clamp(min=tiny)
        spread = variances / (1 - share).clamp(min=1e-6)
    scaled = spread / spread.sum(1, keepdim=True).clamp(min=tiny).sqrt()
    return torch.diag_embed(weights @ spread) - (scaled.mT * weights[..., None, :]) @ scaled
