"""The calibration maps of one kind as a model that is linear in its parameters."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.inputs import IMPOSSIBLE
from ..core.numerics import as_working_table, piece_rows
from ..core.rows import Rows
from ..solvers.likelihood import Likelihood
from .map import Calibration, bent, floored

MIXING_CLASSES = 24  # a full matrix has K² parameters, and so a Hessian of K⁴


class Piece(NamedTuple):
    """Some rows, and what the parameters multiply."""

    rows: Rows
    shared: list[Tensor]  # tables, each with one parameter for all classes
    own: Tensor | None  # [n, D, K or 1], each with one parameter for each class


@dataclass(frozen=True)
class Family:
    """log L is linear in the parameters: [shared | K biases | D × K of the classes' own]."""

    kind: str
    num_classes: int
    cut: bool
    zero: Tensor  # what an exact zero counts as: the lowest score seen otherwise
    whitening: tuple[Tensor, Tensor] | None  # centre and size of the scores that classes mix

    @classmethod
    def of(cls, rows: Rows, kind: str) -> "Family":
        lowest = rows.values.amin()
        if lowest <= IMPOSSIBLE:
            lowest = rows.values.where(rows.values > IMPOSSIBLE, 0).amin()
        zero, whitening = lowest.double().clamp(max=-16), None
        if kind == "vector" and rows.top is not None:
            raise ValueError("vector scaling needs whole rows; set the estimator's top_scores=None")
        if kind == "shrunk" and rows.num_classes <= MIXING_CLASSES:
            shape = _centred(bent(rows.values.double().maximum(zero)))
            size = shape.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
            whitening = shape.mean(0), size
        return cls(kind, rows.num_classes, rows.top is not None, zero, whitening)

    @property
    def num_shared(self) -> int:
        """The scale; for "shrunk" the bend; for cut rows a correction of their flat tail."""
        return 1 + (self.kind == "shrunk") + self.cut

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

    def scores(self, rows: Rows) -> Tensor:
        table = as_working_table(rows.values)
        if self.kind != "shrunk" and table.amin() > IMPOSSIBLE:
            return table
        return floored(table, self.floor.to(table.dtype), self.zero.to(table.dtype))

    def pieces(self, rows: Rows) -> list[Piece]:
        scores = self.scores(rows)
        size = max(1024, piece_rows(scores.shape[1], scores.device))
        return [
            self._piece(rows[start : start + size], scores[start : start + size])
            for start in range(0, len(rows), size)
        ]

    def _piece(self, rows: Rows, scores: Tensor) -> Piece:
        shared, own = [scores], None
        if self.kind == "shrunk":
            shared.append(bent(scores))
        if self.cut:
            tail = torch.arange(scores.shape[1], device=scores.device) == scores.shape[1] - 1
            shared.append(tail.to(scores.dtype).expand_as(scores))
        if self.whitening:
            centre, size = (part.to(scores.dtype) for part in self.whitening)
            own = ((_centred(shared[1]) - centre) / size)[..., None]
        elif self.kind == "vector":
            own = scores[:, None]
        return Piece(rows, shared, own)

    def logs(self, piece: Piece, parameters: Tensor) -> Tensor:
        """The table of log-likelihoods, without the biases."""
        parameters = parameters.to(piece.shared[0].dtype)
        logs = piece.shared[0] * parameters[0]
        for index, table in enumerate(piece.shared[1:], 1):
            logs.addcmul_(table, parameters[index])
        if piece.own is not None:
            own = parameters[self.biases.stop :].view(-1, self.num_classes)
            logs += torch.einsum("ndk,dk->nk", piece.own, own)
        return logs

    def likelihood(self, rows: Rows, parameters: Tensor) -> Likelihood:
        table = self.scores(rows)
        size = piece_rows(table.shape[1], table.device)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            table[part] = self.logs(self._piece(rows[part], table[part]), parameters)
        return Likelihood.from_logs(rows, table, parameters[self.biases])

    def calibration(self, parameters: Tensor) -> Calibration:
        scale, bias = parameters[0], parameters[self.biases]
        own, mixing = parameters[self.biases.stop :], parameters.new_zeros(0)
        if self.whitening:
            centre, size = self.whitening
            weights = own.view(-1, self.num_classes) / size
            mixing, bias = _centred(weights.mT).mT, bias - centre @ weights
        elif self.kind == "vector":
            scale = scale + own
        bend = parameters[1] if self.kind == "shrunk" else torch.zeros_like(parameters[0])
        parts = {"scale": scale, "bend": bend, "mixing": mixing, "bias": bias}
        return Calibration(
            **{name: part.clone() for name, part in parts.items()}, floor=self.floor, zero=self.zero
        )


def _centred(table: Tensor) -> Tensor:
    return table - table.mean(1, keepdim=True)
