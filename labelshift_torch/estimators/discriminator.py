"""A logistic model that tells target rows from weighted source rows."""

import torch
from torch import Tensor

from ..core import squares
from .fourier_features import Features


class Discriminator:
    """D(x) = sigmoid(θ·φ(x) + c), trained by steps that a bound on the Hessian makes safe.

    It maximises Σ target weights · log D + Σ source weights · log(1 − D) − ridge ‖θ‖² / 2.
    """

    def __init__(self, source: Features, target: Features, ridge: float) -> None:
        self.source, self.target = source, target
        hessian = (_second_moment(source) / 2 + _second_moment(target)) / 2
        size = squares.diagonal(hessian).mean()
        if source.rows.top is None:  # faint scores are mostly their mean, which tells nothing
            size = size.minimum(100 * source.plain.var(0, correction=0).mean() + 1e-9 * size)
        self._ridge = ridge * size
        self._step = squares.inverse(squares.plus_diagonal(hessian, self._ridge + 1e-100))
        self.parameters = hessian.new_zeros(len(hessian))

    def logits(self, features: Features) -> Tensor:
        if features.rows.top is not None:  # probabilities sum to 1, so they hold the constant
            return features.times(self.parameters)
        return features.times(self.parameters[:-1]) + self.parameters[-1]

    def train(self, source_weights: Tensor, target_weights: Tensor) -> None:
        """One step. Each side's weights sum to 1."""
        uphill = -self._ridge * self.parameters
        for features, weights, sign in (
            (self.source, source_weights, -1),
            (self.target, target_weights, 1),
        ):
            errors = sign * weights * (-sign * self.logits(features)).sigmoid()
            sums = features.column_sums(errors)
            uphill += (
                sums if features.rows.top is not None else torch.cat([sums, errors.sum()[None]])
            )
        self.parameters = self.parameters + squares.times(self._step, uphill)


def _second_moment(features: Features) -> Tensor:
    """E[φ φᵀ] with a constant feature; for top-k rows of probabilities, its bound diag(E φ)."""
    ones = features.plain.new_ones(len(features))
    if features.rows.top is not None:
        return features.column_sums(ones) / len(features)
    parts = features.plain, features.fourier, ones[:, None]
    return torch.cat([torch.cat([a.mT @ b for b in parts], 1) for a in parts]) / len(features)
