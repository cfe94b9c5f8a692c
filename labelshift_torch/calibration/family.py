"""The calibration maps of one kind as a model that is linear in its parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.inputs import IMPOSSIBLE
from ..core.numerics import as_working_table, exp_in_place, piece_rows, row_centred, top_two
from ..core.rows import Rows
from ..solvers.likelihood import Likelihood
from .map import Calibration, bent

NONLINEAR = ("shrunk", "vector")  # the maps that depend on how a row is normalised
MIXING_CLASSES = 24  # a full matrix has K² parameters, and so a Hessian of K⁴
STANDARD_MARGIN = 3.0  # between a row's two top scores, as of a calibrated 80% classifier
PASSES = 8  # a fit reads its table at least this often
SAMPLE_ROWS = 2**16  # plenty to standardise by


@dataclass(frozen=True)
class Chunk:
    """Some rows, and what the parameters multiply."""

    rows: Rows
    shared: list[Tensor]  # tables, each with one parameter for all classes
    features: Tensor | None  # [1 + K, n]: a constant, then what each class has a weight for

    @cached_property
    def feature_pairs(self) -> Tensor:
        """Products of the features, which every Hessian needs."""
        assert self.features is not None
        return pair_products(self.features)


def pair_products(columns: Tensor) -> Tensor:
    """From [D, n], the products of rows d ≤ e, as [D (D + 1) / 2, n] in `triu_indices` order."""
    size, start = len(columns), 0
    products = columns.new_empty(size * (size + 1) // 2, columns.shape[1])
    for index, column in enumerate(columns):
        torch.mul(columns[index:], column, out=products[start : start + size - index])
        start += size - index
    return products


@dataclass(frozen=True)
class Family:
    """log L is linear in the parameters: [shared | K biases | D × K of the classes' own].

    Scores are first brought to a standard margin, so that no fit depends on their scale.
    """

    kind: str
    num_classes: int
    top_k: bool
    zero: Tensor  # what an exact zero counts as: the lowest score seen otherwise
    sharpness: Tensor
    whitening: tuple[Tensor, Tensor] | None = None  # centre and size of the scores that classes mix

    @classmethod
    def of(cls, rows: Rows, kind: str) -> "Family":
        if kind == "vector" and rows.top is not None:
            raise ValueError("vector scaling needs whole rows; set the estimator's top_scores=None")
        lowest = rows.values.amin()
        if lowest <= IMPOSSIBLE:
            lowest = rows.values.where(rows.values > IMPOSSIBLE, 0).amin()
        zero = lowest.double().clamp(max=-16)  # float32 gives a zero about there
        # A map that is linear in the scores takes up any error in their standard scale.
        sample = rows[:: -(-len(rows) // (SAMPLE_ROWS if kind in NONLINEAR else 256))]
        margin = torch.sub(*top_two(sample.values.clamp(min=zero))).mean(dtype=torch.float64)
        sharpness = (STANDARD_MARGIN / margin).where(margin > 1e-7, 1)
        family = cls(kind, rows.num_classes, rows.top is not None, zero, sharpness)
        if kind != "shrunk" or rows.num_classes > MIXING_CLASSES:
            return family
        shape = row_centred(bent(family.scores(sample, family.table(sample)).double()))
        size = shape.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
        return replace(family, whitening=(shape.mean(0), size))

    @property
    def num_shared(self) -> int:
        """The scale; for "shrunk" the bend; for top-k rows a correction of their flat tail."""
        return 1 + (self.kind == "shrunk") + self.top_k

    @property
    def biases(self) -> slice:
        return slice(self.num_shared, self.num_shared + self.num_classes)

    @property
    def size(self) -> int:
        own = self.num_classes if self.whitening else self.kind == "vector"
        return self.biases.stop + own * self.num_classes

    @property
    def floor(self) -> Tensor:
        """A bent map is not trusted below the scores that it was fitted on."""
        return self.zero if self.kind == "shrunk" else torch.full_like(self.zero, -math.inf)

    def table(self, rows: Rows) -> Tensor:
        """A copy of the values, for `scores` to overwrite."""
        return as_working_table(rows.values, max(PASSES, self.num_classes if self.whitening else 0))

    def scores(self, rows: Rows, table: Tensor) -> Tensor:
        """The standardised log-probabilities."""
        if self.kind == "shrunk":
            table.clamp_(min=float(self.floor))
        else:
            torch.threshold_(table, IMPOSSIBLE, float(self.zero))
        table.sub_(table.amax(1, keepdim=True)).mul_(float(self.sharpness))
        if self.kind in NONLINEAR:
            ones = table.new_ones(self.num_classes)
            table -= rows.times(exp_in_place(table.clamp(min=-60)), ones).log_()[:, None]
        return table

    def chunks(self, rows: Rows) -> list[Chunk]:
        return list(self._chunks(rows, self.table(rows)))

    def _chunks(self, rows: Rows, table: Tensor) -> Iterator[Chunk]:
        size = max(1024, piece_rows(table.shape[1], table.device))
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            yield self._chunk(part, self.scores(part, table[start : start + size]))

    def _chunk(self, rows: Rows, scores: Tensor) -> Chunk:
        shared, features = [scores], None
        if self.kind == "shrunk":
            shared.append(bent(scores))
        if self.top_k:
            tail = torch.arange(scores.shape[1], device=scores.device) == scores.shape[1] - 1
            shared.append(tail.to(scores.dtype).expand_as(scores))
        if self.whitening:
            centre, size = (part.to(scores.dtype) for part in self.whitening)
            whitened = row_centred(shared[1]).sub_(centre).div_(size).mT
            features = torch.cat([torch.ones_like(whitened[:1]), whitened])
        return Chunk(rows, shared, features)

    def logs(self, chunk: Chunk, parameters: Tensor) -> Tensor:
        """The table of log-likelihoods, without the biases."""
        parameters = parameters.to(chunk.shared[0].dtype)
        own = parameters[self.biases.stop :]
        logs = chunk.shared[0] * (parameters[0] + own if self.kind == "vector" else parameters[0])
        for index, table in enumerate(chunk.shared[1:], 1):
            logs.addcmul_(table, parameters[index])
        if chunk.features is not None:
            logs.mT.addmm_(own.view(-1, self.num_classes).mT, chunk.features[1:])
        return logs

    def likelihood(self, rows: Rows, parameters: Tensor) -> Likelihood:
        table = self.table(rows)
        for chunk in self._chunks(rows, table):
            chunk.shared[0].copy_(self.logs(chunk, parameters))
        return Likelihood.from_logs(rows, table, parameters[self.biases])

    def calibration(self, parameters: Tensor) -> Calibration:
        scale, bias = parameters[0], parameters[self.biases]
        own, mixing = parameters[self.biases.stop :], parameters.new_zeros(0)
        if self.whitening:
            centre, size = self.whitening
            weights = own.view(-1, self.num_classes) / size
            mixing, bias = row_centred(weights.mT).mT, bias - centre @ weights
        elif self.kind == "vector":
            scale = scale + own
        bend = parameters[1] if self.kind == "shrunk" else torch.zeros_like(parameters[0])
        parts = {"scale": scale, "bend": bend, "mixing": mixing, "bias": bias}
        fixed = {"floor": self.floor, "zero": self.zero, "sharpness": self.sharpness}
        return Calibration(**{name: part.clone() for name, part in (parts | fixed).items()})
