"""Estimators that need only the confusion matrix C and the target's mean prediction μ."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ..core import squares
from ..core.numerics import many_small_steps
from ..core.rows import Rows
from ..solvers.least_squares import gram_of, match_moments
from ..solvers.likelihood import Likelihood
from ..solvers.mixture import Mixture
from ..solvers.simplex import solve_simplex
from .base import MATRIX_CLASSES, Evidence, Fit
from .moments import Moments


def _as_fit(moments: Moments, weights: Tensor, converged: bool) -> Fit:
    prior = weights * moments.evidence.known_prior
    prior = prior / prior.sum()
    return Fit(prior, converged, partial(moments.noise, prior))


@dataclass(frozen=True)
class BBSE:
    """min ‖μ − Cβ‖² over β ≥ 0, Σβp = 1 (Lipton, Wang and Smola 2018), from softmax vectors."""

    name: ClassVar[str] = "bbse"
    needs: ClassVar[str] = "soft"
    max_classes: ClassVar[int | None] = MATRIX_CLASSES

    def fit(self, evidence: Evidence) -> Fit:
        moments = Moments.of(evidence, getattr(evidence, self.needs))
        weights, converged = many_small_steps(match_moments)(
            moments.joint[None], moments.target_mean[None], evidence.known_prior[None]
        )
        return _as_fit(moments, weights[0], bool(converged))


@dataclass(frozen=True)
class HardBBSE(BBSE):
    """`BBSE` from counts of the predicted classes."""

    name: ClassVar[str] = "bbse-hard"
    needs: ClassVar[str] = "hard"


@dataclass(frozen=True)
class KL:
    """min KL(μ ‖ Cβ) over β ≥ 0, Σβp = 1: the likelihood of the target's soft class counts."""

    name: ClassVar[str] = "kl"
    needs: ClassVar[str] = "soft"
    max_classes: ClassVar[int | None] = MATRIX_CLASSES

    def fit(self, evidence: Evidence) -> Fit:
        moments, start = Moments.of(evidence, evidence.soft), evidence.known_prior
        # A predicted class that no validation row ever got says nothing about the mix.
        seen = moments.class_means.amax(0) > 1e-25
        table = moments.class_means.mT[seen]
        likelihood = Likelihood(Rows(table, len(start)), table, torch.ones_like(start))
        shares = moments.target_mean[seen] + 1e-100
        mixture = Mixture(likelihood, torch.zeros_like(start), shares, damping=1e-12)
        prior, converged = mixture.maximise(start)
        return _as_fit(moments, prior / start, converged)


@dataclass(frozen=True)
class RLLS:
    """min ‖μ − Cβ‖ + alpha·ρ·‖β − 1‖ over β ≥ 0, rescaled (Azizzadenesheli et al. 2019).

    C is the confusion matrix [K, K] and μ the target's mean prediction [K]. Pass it as `method=`.

    Args:
        alpha: how hard the weights are pulled toward 1. By default the paper's 0.01, and past 30
            classes 0.3 / K: C shrinks as 1 / K, so a fixed pull would hide any shift.
        delta: ρ bounds the error of C with probability 1 − delta.

    Raises:
        ValueError: `alpha` is negative, or `delta` is not between 0 and 1.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, [0, 1] * 50, val + val[:1] * 100, method=ls.RLLS(alpha=0.001))
    >>> found.target_prior.round(decimals=2)
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """

    alpha: float | None = None
    delta: float = 0.05

    name: ClassVar[str] = "rlls"
    needs: ClassVar[str] = "soft"
    max_classes: ClassVar[int | None] = MATRIX_CLASSES

    def __post_init__(self) -> None:
        if not ((self.alpha is None or self.alpha >= 0) and 0 < self.delta < 1):
            raise ValueError(f"RLLS needs alpha ≥ 0 and 0 < delta < 1; got {self}")

    def fit(self, evidence: Evidence) -> Fit:
        moments = Moments.of(evidence, evidence.soft)
        rows = float(evidence.effective_counts.sum())
        tail = 2 * math.log(2 * len(evidence.counts) / self.delta) / rows
        alpha = min(0.01, 0.3 / len(evidence.counts)) if self.alpha is None else self.alpha
        penalty = alpha * (tail + 3 * math.sqrt(tail))
        # The bound is for scores that span 0 to 1. Faint ones have as much less error.
        means = moments.class_means
        penalty *= min(1.0, 10 * float((means.amax(0) - means.amin(0)).max()) + 1e-6)
        weights, converged = _minimise_norms(moments.joint, moments.target_mean, penalty)
        return _as_fit(moments, weights + 1e-100, converged)


@many_small_steps
def _minimise_norms(joint: Tensor, mean: Tensor, penalty: float) -> tuple[Tensor, bool]:
    """The optimum is a ridge solution whose ridge is penalty·‖μ − Cβ‖ / ‖β − 1‖: a root in one
    variable, found by secant steps on its logarithm, kept inside a bracket."""
    gram, linear = gram_of(joint[None])[0], mean @ joint
    weights, shift = torch.ones_like(linear), mean - joint.sum(1)
    if (shift @ joint).norm() <= penalty * shift.norm():
        return weights, True
    scale = math.log(float(gram.trace()) / len(gram))
    low, high, free = scale - 25, scale + 25, None
    point, earlier = scale - 4, None
    for _ in range(60):
        ridge = math.exp(point)
        system = squares.plus_diagonal(gram, ridge)[None]
        found = solve_simplex(system, linear[None] + ridge, torch.zeros_like(system[:, 0]), free)
        moved, weights, free = found.weights[0] - weights, found.weights[0], found.weights > 0
        wanted = penalty * (mean - joint @ weights).norm() / (weights - 1).norm().clamp(min=1e-100)
        excess = math.log(float(wanted) + 1e-100) - point
        if abs(excess) < 1e-4 or high - low < 1e-4 or (earlier and moved.abs().max() < 1e-8):
            return weights, bool(found.converged)
        low, high = (point, high) if excess > 0 else (low, point)
        gradient = (excess - earlier[1]) / (point - earlier[0]) if earlier else -1.0
        earlier, point = (point, excess), point - excess / min(gradient, -1e-2)
        if not low < point < high:
            point = (low + high) / 2
    return weights, False
