"""Calibrated log-likelihoods of kept rows, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.map import Calibration
from ..core.numerics import piece_rows, row_centred
from ..core.rows import Rows
from ..core.samples import at_most
from ..estimators.base import Evidence

MOST_ROWS, MOST_VALUES = 200_000, 2**27  # that one pass reads


class Affine(NamedTuple):
    """Takes centred log-likelihoods [n, k] to logits, or to other log-likelihoods."""

    scale: Tensor
    shift: Tensor

    @classmethod
    def identity(cls, like: Tensor) -> "Affine":
        return cls(torch.ones_like(like), torch.zeros_like(like))

    def __call__(self, table: Tensor) -> Tensor:
        return torch.addcmul(self.shift, table, self.scale)

    def toward(self, other: "Affine", share: float) -> "Affine":
        return Affine(self.scale.lerp(other.scale, share), self.shift.lerp(other.shift, share))

    def under(self, mix: Tensor, power: float = 1.0) -> "Affine":
        """Followed by Bayes' rule for `mix`; a `power` of -1 takes that away again."""
        return Affine(self.scale, self.shift + power * mix.clamp(min=1e-12).log())


class MeanPosterior(NamedTuple):
    """Of each class's probability, over `rows` rows."""

    mean: Tensor
    square: Tensor
    rows: int

    @property
    def variance(self) -> Tensor:
        return (self.square - self.mean**2).clamp(min=0)

    @property
    def label_variance(self) -> Tensor:
        """Of a row's label around its probability, if that is calibrated."""
        return (self.mean - self.square).clamp(min=0)


@dataclass(frozen=True)
class Scorer:
    """Columns are the classes that have validation rows, and each row is centred."""

    evidence: Evidence
    calibration: Calibration

    def chunks(self, rows: Rows) -> Iterator[Tensor]:
        known, step = self.evidence.known, piece_rows(rows.num_classes, rows.values.device)
        for start in range(0, len(rows), step):
            table = self.calibration.log_likelihood(rows[start : start + step].dense().double())
            yield row_centred(table if len(known) == rows.num_classes else table[:, known])

    def table(self, rows: Rows) -> Tensor:
        return torch.cat(list(self.chunks(rows)))

    def labels(self, rows: Rows) -> Tensor:
        """The labels of `rows`, which must be known classes, as columns."""
        return ((self.evidence.counts > 0).cumsum(0) - 1)[rows.labels]

    def sample(self, rows: Rows, values: int = MOST_VALUES) -> Rows:
        return at_most(rows, max(1, min(MOST_ROWS, values // rows.num_classes)), self.evidence.seed)

    def moments(self, rows: Rows, logits: Affine, values: int = MOST_VALUES) -> MeanPosterior:
        rows, sums = self.sample(rows, values), logits.shift.new_zeros(2, len(logits.shift))
        for table in self.chunks(rows):
            probabilities = logits(table).softmax(1)
            sums[0] += probabilities.sum(0)
            sums[1] += probabilities.square_().sum(0)
        return MeanPosterior(sums[0] / len(rows), sums[1] / len(rows), len(rows))
