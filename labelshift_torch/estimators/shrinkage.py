"""Weights that are safe to train with: an estimate shrunk toward no shift by its own noise."""

import torch
from torch import Tensor

from ..core.simplex import project_simplex, solve_simplex
from .base import Noise, diagonal

LEAST_WEIGHT = 0.02  # no class is trained out of existence


def safe_prior(noise: Noise, source_prior: Tensor) -> Tensor:
    """The posterior mode of the mix under β ~ N(1, τ² I), with τ by marginal likelihood."""
    shift = noise.centre / source_prior - 1
    if noise.covariance.ndim == 1:
        variances, seen = noise.covariance / source_prior**2, shift
    else:
        covariance = noise.covariance / torch.outer(source_prior, source_prior)
        # The covariance has no noise across the plane Σβp = 1; nor has the prior.
        variances, axes = (part[..., 1:] for part in torch.linalg.eigh(covariance))
        variances, seen = variances.clamp(min=1e-12), shift @ axes
    spreads = torch.logspace(-6, 4, 81, dtype=shift.dtype, device=shift.device)[:, None]
    total = variances + spreads
    spread = spreads[(total.log() + seen**2 / total).sum(1).argmin()]
    if noise.covariance.ndim == 1:
        prior = project_simplex(source_prior * (1 + shift * spread / (spread + variances)))
    else:
        gram = (axes * (1 / variances + 1 / spread)) @ axes.mT
        linear = axes @ (seen / variances) + gram.sum(1)
        prior = source_prior * solve_simplex(gram[None], linear[None], source_prior[None])[0][0]
    doubt = diagonal(noise.covariance).sqrt().minimum(source_prior) / 2
    prior = prior.maximum(doubt).maximum(LEAST_WEIGHT * source_prior)
    return prior / prior.sum()
