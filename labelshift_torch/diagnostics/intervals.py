"""Intervals for the target population's class mix, in closed form."""

from statistics import NormalDist

import torch
from torch import Tensor


def critical_value(level: float) -> float:
    """How many standard deviations, each way, cover `level`."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9; got {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def score_interval(
    centre: Tensor, variance: Tensor, chance: Tensor | float, critical: float
) -> tuple[Tensor, Tensor]:
    """The shares q with (centre − q)² ≤ critical² (variance + chance · q (1 − q)).

    As in Wilson's interval, the sampling variance is taken at q and not at the estimate, so a class
    that seems absent still gets room.
    """
    centre, slope = centre.clamp(0, 1), critical**2 * chance
    middle = (centre + slope / 2) / (1 + slope)
    half = (middle**2 - (centre**2 - critical**2 * variance) / (1 + slope)).clamp(min=0).sqrt()
    return (middle - half).clamp(0, 1), (middle + half).clamp(0, 1)


def ratio_interval(
    share: Tensor, low: Tensor, high: Tensor, source: Tensor, source_rows: float, critical: float
) -> tuple[Tensor, Tensor]:
    """The interval for share / source, where `source` is itself a mix of `source_rows` rows."""
    log_error = critical * ((1 - source) / (source_rows * source)).sqrt()  # of its logarithm
    below = torch.hypot(share - low, share * -(-log_error).expm1())
    above = torch.hypot(high - share, share * log_error.expm1())
    return (share - below).clamp(min=0) / source, (share + above) / source
