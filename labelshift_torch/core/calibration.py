"""Fit a calibration to labelled rows, by Newton's method."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import squares
from .calibration_derivatives import derivatives, observed
from .calibration_family import Family, Piece
from .calibration_map import Calibration
from .calibration_prior import Prior
from .inputs import check_choice
from .likelihood import Likelihood
from .numerics import plain_torch
from .rows import Rows

KINDS = ("none", "temperature", "bcts", "vector", "shrunk")
MOST_STEPS = 60


@dataclass(frozen=True)
class FittedCalibration:
    family: Family
    parameters: Tensor
    prior: Prior
    counts: Tensor  # labelled rows of each class
    curvature: Tensor  # the data's, for the last block of parameters

    @property
    def map(self) -> Calibration:
        return self.family.calibration(self.parameters)

    def likelihood(self, rows: Rows) -> Likelihood:
        return self.family.likelihood(rows, self.parameters)

    def count_covariance(self, rows: Rows, mix: Tensor) -> Tensor:
        """What the parameters' uncertainty adds to the sum of the posteriors of `rows` at `mix`."""
        found = derivatives(self.family, self.family.pieces(rows), self.parameters, mix, True)
        covariance = self.prior.covariance(self.curvature)
        if covariance.ndim == 2:
            # The likelihood counts the classes' sizes as noise, but they are known: the biases are
            # surer by that much (Prentice and Pyke 1979).
            response = covariance @ self.curvature[:, self.family.biases]
            covariance = covariance - squares.sandwich(response, 1 / self.counts.clamp(min=1))
        return squares.sandwich(found.curvature[-1], covariance)


@plain_torch()
def fit_calibration(
    log_probs: Tensor, labels: Tensor, kind: str = "bcts", train_prior: Tensor | None = None
) -> Calibration:
    """The map of `kind` for checked log-probabilities [n, K] and labels [n]."""
    return fit_rows(Rows.of(log_probs, None, labels), kind, train_prior)


def fit_rows(
    rows: Rows, kind: str, train_prior: Tensor | None, applied_weights: Tensor | None = None
) -> Calibration:
    return fit_parameters(rows, kind, train_prior, applied_weights).map


def fit_parameters(
    rows: Rows, kind: str, train_prior: Tensor | None, applied_weights: Tensor | None = None
) -> FittedCalibration:
    """max Σ_i log p(label_i | row i) + log prior, where p(k | row) ∝ (rows of class k) L[row, k]."""
    check_choice(kind, "calibration", KINDS)
    family, counts = Family.of(rows, kind), rows.label_counts()
    mix = counts / len(rows)
    prior = Prior.of(family, mix if train_prior is None else train_prior, applied_weights)
    if kind == "none":
        return FittedCalibration(family, prior.origin, prior, counts, torch.zeros_like(counts))
    return _newton(family, family.pieces(rows), counts, prior)


def _newton(family: Family, pieces: list[Piece], counts: Tensor, prior: Prior) -> FittedCalibration:
    totals = sum(observed(family, piece) for piece in pieces)
    assert isinstance(totals, Tensor)
    mix = counts / counts.sum()
    # From too sharp a start, the curvature vanishes and Newton steps overshoot.
    parameters = prior.origin.clone()
    parameters[0] = (3 / _typical_spread(pieces)).clamp(max=1)
    damping = 1 + 30 * torch.finfo(pieces[0].shared[0].dtype).eps
    here, learning = derivatives(family, pieces, parameters, mix), False
    for _ in range(MOST_STEPS):
        uphill = totals - here.slope
        for block in here.curvature:
            squares.diagonal(block).mul_(damping)
        if learning:
            prior = prior.learned(parameters, uphill, here.curvature[-1])
        uphill = uphill - prior.precision * (parameters - prior.mean)
        step = _solve_blocks(here.curvature, prior.precision, uphill)
        gain = float(step @ uphill)
        if gain < (0.1 if learning else 1e-2) and (learning or not prior.groups):
            parameters = parameters + step
            break
        learning = learning or (bool(prior.groups) and gain < family.num_classes)
        loss = float(here.value - totals @ parameters + prior.penalty(parameters))
        for length in (0.5**power for power in range(30)):
            trial = parameters + length * step
            there = derivatives(family, pieces, trial, mix)
            if (
                there.value - totals @ trial + prior.penalty(trial)
                <= loss - length * gain / 10 + 2e-3
            ):
                break
        else:
            break  # rounding hides any further gain
        parameters, here = trial, there
    return FittedCalibration(family, parameters, prior, counts, here.curvature[-1])


def _typical_spread(pieces: list[Piece]) -> Tensor:
    """The root mean square of the scores, less what a calibrated model's have in any case."""
    total = sum(torch.linalg.vector_norm(piece.shared[0]).square() for piece in pieces)
    return (total / sum(piece.shared[0].numel() for piece in pieces)) ** 0.5 / 3


def _solve_blocks(blocks: list[Tensor], precision: Tensor, vector: Tensor) -> Tensor:
    sizes = [len(block) for block in blocks]
    parts = zip(blocks, precision.split(sizes), vector.split(sizes), strict=True)
    return torch.cat([squares.solve(squares.plus_diagonal(b, p), v) for b, p, v in parts])
