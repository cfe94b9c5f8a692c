"""Class likelihoods of rows, and the sums over rows that likelihood methods are made of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import squares
from ..core.numerics import exp_in_place
from ..core.rows import Rows

SMALLEST = 1e-30  # keeps every row possible under every mix, in float32 too


@dataclass(frozen=True)
class Likelihood:
    """L[i, k] ∝ p(row i | class k), as `table` (laid out like `rows`) times `scale` [K].

    Vectors over classes are float64; vectors over rows have the table's precision.
    """

    rows: Rows
    table: Tensor
    scale: Tensor

    @classmethod
    def from_logs(cls, rows: Rows, logs: Tensor, bias: Tensor) -> "Likelihood":
        """From a table of log-likelihoods, which is overwritten, plus a bias [K]."""
        table = exp_in_place(logs.sub_(logs.amax(1, keepdim=True)).clamp_(min=-69))
        return cls(rows, table, (bias - bias.max()).exp().clamp(min=SMALLEST**0.25))

    def __len__(self) -> int:
        return len(self.table)

    def in_float64(self) -> "Likelihood":
        return Likelihood(self.rows, self.table.double(), self.scale)

    def marginal(self, mix: Tensor) -> Tensor:
        """Σ_k L[i, k] mix[k]: [n]."""
        weights = (self.scale * mix).to(self.table.dtype)
        return self.rows.times(self.table, weights).clamp_(min=SMALLEST)

    def column_sums(self, weights: Tensor) -> Tensor:
        """Σ_i weights[i] L[i, k]: [K]."""
        return self.rows.column_sums(self.table, weights) * self.scale

    def cubes(self, weights: Tensor) -> Tensor:
        """Σ_i weights[i] L[i, k]³: [K]."""
        return self.rows.column_sums(self.table**3, weights) * self.scale**3

    def gram(self, root_weights: Tensor) -> Tensor:
        """Σ_i root_weights[i]² L[i] L[i]ᵀ; of top-k rows, only its diagonal."""
        table = self.table * root_weights[:, None]
        if self.rows.top is None:
            gram = (table.mT @ table).double()
        else:
            gram = self.rows.column_sums(table.square_(), torch.ones_like(root_weights)).double()
        return squares.scaled(self.scale, gram, self.scale)

    def sums_by_label(self, weights: Tensor) -> Tensor:
        """[k, j]: Σ weights[i] L[i, k] over the rows labelled j; of top-k rows, the diagonal."""
        labels, classes = self.rows.labels, len(self.scale)
        assert labels is not None
        whole = self.rows.top is None
        terms = (
            self.table * weights[:, None] if whole else self.rows.at_labels(self.table) * weights
        )
        sums = self.scale.new_zeros(classes, *terms.shape[1:]).index_add_(0, labels, terms.double())
        return (sums * self.scale).t()
