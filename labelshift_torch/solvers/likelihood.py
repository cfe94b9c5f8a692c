"""Class likelihoods of rows, and the sums over rows that likelihood methods are made of."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ..core import squares
from ..core.numerics import exp_in_place, piece_rows
from ..core.rows import Rows
from ..core.sums import add_rows

SMALLEST = 1e-30  # keeps every row possible under every mix, in float32 too


@dataclass(frozen=True)
class Likelihood:
    """L[i, k] ∝ p(row i | class k), as `table` (laid out like `rows`) times `scale` [K].

    Vectors over classes are float64. Sums over rows have the precision of their weights.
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

    def _chunks(self, weights: Tensor) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        """Sums over rows are taken in chunks. Over a million rows at once, float32 rounding would
        outweigh the last steps of a solver."""
        size = piece_rows(self.table.shape[1], self.table.device)
        if len(weights) <= size:
            yield self.rows, self.table.to(weights.dtype), weights
            return
        for start in range(0, len(weights), size):
            part = slice(start, start + size)
            yield self.rows[part], self.table[part].to(weights.dtype), weights[part]

    def marginal(self, mix: Tensor) -> Tensor:
        """Σ_k L[i, k] mix[k]: [n]."""
        weights = (self.scale * mix).to(self.table.dtype)
        return self.rows.times(self.table, weights).clamp_(min=SMALLEST)

    def column_sums(self, weights: Tensor) -> Tensor:
        """Σ_i weights[i] L[i, k]: [K]."""
        return _total(rows.column_sums(t, w) for rows, t, w in self._chunks(weights)) * self.scale

    def cubes(self, weights: Tensor) -> Tensor:
        """Σ_i weights[i] L[i, k]³: [K]."""
        sums = _total(rows.column_sums(t**3, w) for rows, t, w in self._chunks(weights))
        return sums * self.scale**3

    def gram(self, root_weights: Tensor) -> Tensor:
        """Σ_i root_weights[i]² L[i] L[i]ᵀ; of top-k rows, only its diagonal."""
        gram = _total(_gram(rows, t * w[:, None]) for rows, t, w in self._chunks(root_weights))
        return squares.scaled(self.scale, gram, self.scale)

    def sums_by_label(self, weights: Tensor) -> Tensor:
        """[k, j]: Σ weights[i] L[i, k] over the rows labelled j; of top-k rows, the diagonal."""
        classes, whole = len(self.scale), self.rows.top is None
        sums = self.scale.new_zeros((classes, classes) if whole else (classes,))
        for rows, table, part in self._chunks(weights.double()):
            assert rows.labels is not None
            terms = table * part[:, None] if whole else rows.at_labels(table) * part
            add_rows(sums, rows.labels, terms)
        return (sums * self.scale).t()


def _total(parts: Iterator[Tensor]) -> Tensor:
    total = next(parts).double()
    for part in parts:
        total += part
    return total


def _gram(rows: Rows, table: Tensor) -> Tensor:
    if rows.top is None:
        return table.mT @ table
    return rows.column_sums(table.square_(), table.new_ones(len(table)))
