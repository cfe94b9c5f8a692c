"""A finite-sample bound on the error of the weights; docs/reference/methods.md derives it."""

import math

from torch import Tensor


def _bernstein(variance: float, largest: float, dimensions: int, risk: float) -> float:
    """A norm that a sum of independent centred matrices exceeds with chance at most `risk`.

    This is the matrix Bernstein inequality (Tropp 2012, theorem 1.6).
    """
    tail = math.log(dimensions / risk)
    return math.sqrt(2 * variance * tail) + 2 * largest * tail / 3


def weight_error_bound(
    weights: Tensor,
    source_prior: Tensor,
    counts: Tensor,
    num_target: float,
    smallest_singular_value: float,
    residual: float,
    risk: float,
) -> float:
    """‖weights − β‖ is at most this, except with chance `risk`; `residual` is ‖μ̂ − Ĉ weights‖."""
    classes, steps = len(weights), source_prior / counts
    shares = source_prior * steps
    variance = max(float(shares.sum()) / 2, float(shares.max()))
    confusion = _bernstein(variance, math.sqrt(2) * float(steps.max()), 2 * classes, risk / 2)
    mean = _bernstein(1 / num_target, math.sqrt(2) / num_target, classes + 1, risk / 2)
    size, margin = float(weights.norm()), smallest_singular_value - confusion
    anyway = size + 1 / float(source_prior.min())  # no β is longer than 1 / min p
    return min(anyway, (residual + mean + confusion * size) / margin) if margin > 0 else anyway
