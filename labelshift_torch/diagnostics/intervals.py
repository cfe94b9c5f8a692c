"""Intervals for the target population's class mix, in closed form."""

from statistics import NormalDist

import torch
from torch import Tensor

from ..core import squares
from ..estimators.base import Noise


def critical_value(level: float) -> float:
    """How many standard deviations, each way, cover `level`."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9; got {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def spread_of(noise: Noise, target_rows: float) -> tuple[Tensor, Tensor, Tensor | float]:
    """The `centre`, `variance` and `chance` of `score_interval`.

    The noise from a class's own validation rows grows with its share, as sampling noise does, so a
    share that was underestimated does not get a narrower interval for it.
    """
    variance = squares.diagonal(noise.covariance).clamp(min=0)
    if noise.at is None or noise.own_part is None:
        return noise.centre, variance, 1 / target_rows
    part = noise.own_part.where(noise.at < 0.5, 1 - noise.own_part)
    size = noise.at * (1 - noise.at)
    growing = (part * squares.diagonal(noise.from_validation)).clamp(min=0).minimum(size**2)
    return noise.centre, (variance - growing).clamp(min=0), 1 / target_rows + growing / size


def score_interval(
    centre: Tensor, variance: Tensor, chance: Tensor | float, critical: float
) -> tuple[Tensor, Tensor]:
    """The shares q with (centre − q)² ≤ critical² (variance + chance · q (1 − q)).

    As in Wilson's interval, the sampling variance is taken at q and not at the estimate, so a class
    that seems absent still gets room.
    """
    centre, growth = centre.clamp(0, 1), critical**2 * chance
    middle = (centre + growth / 2) / (1 + growth)
    half = (middle**2 - (centre**2 - critical**2 * variance) / (1 + growth)).clamp(min=0).sqrt()
    return (middle - half).clamp(0, 1), (middle + half).clamp(0, 1)


def ratio_interval(
    share: Tensor, low: Tensor, high: Tensor, source: Tensor, source_rows: float, critical: float
) -> tuple[Tensor, Tensor]:
    """The interval for share / source, where `source` is itself a mix of `source_rows` rows."""
    log_error = critical * ((1 - source) / (source_rows * source)).sqrt()  # of its logarithm
    below = torch.hypot(share - low, share * -(-log_error).expm1())
    above = torch.hypot(high - share, share * log_error.expm1())
    return (share - below).clamp(min=0) / source, (share + above) / source
