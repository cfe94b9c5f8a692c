"""From an estimate to weights that are safe to train with."""

import torch
from torch import Tensor

from ..calibration.correction import class_weights


def effective_sample_size(weights: Tensor, source_prior: Tensor) -> Tensor:
    """Kish's effective sample size, as a share of the training rows."""
    return (source_prior @ weights).square() / (source_prior @ weights.square())


def damped(weights: Tensor, source_prior: Tensor, last: Tensor, last_prior: Tensor) -> Tensor:
    """`weights`, drawn toward the `last` ones by half the sample size that those gave up.

    A heavily reweighted model names its favoured class for all that resemble it, so its next
    estimate can move the whole shift to a neighbour. Weights near 1 cause no lag.
    """
    last, last_prior = last.to(weights.device), last_prior.to(weights.device)
    kept = (1 - effective_sample_size(last, last_prior)) / 2
    return class_weights(source_prior, (weights * source_prior).lerp(last * last_prior, kept))


def over_seen_rows(weights: Tensor, prior: Tensor, unseen: list[int]) -> Tensor:
    """`weights` that average 1 over the training rows, and 1 for the classes that have none.

    The target's share of those classes would otherwise be missing from every step's loss.
    """
    if not unseen:
        return weights
    seen = torch.ones_like(weights, dtype=torch.bool)
    seen[unseen] = False
    mean = (weights * prior)[seen].sum() / prior[seen].sum()
    return (weights / mean).where(seen & (mean > 0), 1)
