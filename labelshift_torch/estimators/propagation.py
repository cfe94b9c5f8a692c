"""Expectation propagation for gamma-distributed shares that are seen with normal noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SWEEPS, SCREENING_SWEEPS, FINALISTS = 10, 3, 8
SETTLED = 0.01  # standard deviations that the answer may still move in a sweep


class Hypotheses(NamedTuple):
    centre: Tensor  # [H, k]
    concentration: Tensor  # [H, k]
    log_prior: Tensor  # [H]


def propagate(
    hypotheses: Hypotheses, seen: Tensor, covariance: Tensor, rows: int
) -> tuple[Hypotheses, Tensor, Tensor, Tensor]:
    """The likely hypotheses, their probabilities, and under each the rows' mix's mean and variance.

    `covariance` leaves the shares' sum no freedom, which holds them to 1. A diagonal one does not,
    but then classes are many, each is on its own, and one sweep is exact.
    """
    site_variance, site_mean, answer = None, hypotheses.centre, seen
    for sweep in range(SWEEPS):
        centre, concentration, log_prior = hypotheses
        shape = 1 / (1 / (rows * centre) + 1 / concentration)  # the rows' own chance widens it
        if covariance.ndim == 1:
            fit, mean, variance = _tilted(shape, centre, seen, covariance)
            return hypotheses, (log_prior + fit.sum(1)).softmax(0), mean, variance
        if site_variance is None:
            site_variance = centre**2 / shape
        factor = torch.linalg.cholesky_ex(covariance + torch.diag_embed(site_variance)).L
        precision = torch.cholesky_inverse(factor)
        own, gap = precision.diagonal(dim1=1, dim2=2), site_mean - seen
        pull = (precision @ gap[..., None])[..., 0]
        cavity_mean = site_mean - pull / own
        cavity_variance = (1 / own - site_variance).maximum(1e-10 * site_variance)
        fit, mean, variance = _tilted(shape, centre, cavity_mean, cavity_variance)

        sites = pull**2 / own - own.log() - gap * pull
        log_evidence = (fit + sites / 2 - factor.diagonal(dim1=1, dim2=2).log()).sum(1)
        total = 1 / (centre**2 / shape).sum(1)  # the prior is conditioned on a sum of 1
        log_evidence += log_prior - (total * total.log() - total - total.lgamma())

        belief = log_evidence.softmax(0)
        previous, answer = answer, belief @ mean
        if sweep and ((answer - previous) ** 2 <= SETTLED**2 * (belief @ variance)).all():
            break

        # Sparse priors ask for negative site precisions; bounds and damping keep sweeps stable.
        wanted = (1 / variance - 1 / cavity_variance).clamp(
            0.02 / cavity_variance.maximum(variance), 1e4 / cavity_variance
        )
        shifted = mean * (wanted + 1 / cavity_variance) - cavity_mean / cavity_variance
        damped = 1 / (0.4 / site_variance + 0.6 * wanted)
        site_mean, site_variance = (
            (0.4 * site_mean / site_variance + 0.6 * shifted) * damped,
            damped,
        )
        if sweep + 1 == SCREENING_SWEEPS and len(seen) > 30:
            log_evidence[0] = math.inf  # the first hypothesis stays, and stays first
            best = log_evidence.topk(FINALISTS).indices
            hypotheses = Hypotheses(*(part[best] for part in hypotheses))
            site_mean, site_variance = site_mean[best], site_variance[best]
    return hypotheses, belief, mean, variance


def _tilted(
    shape: Tensor, centre: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Log mass, mean and variance of Gamma(x; shape, mean centre) · N(x; mean, variance).

    In log x the product has one peak and a long left tail, which a sinh-spaced grid covers.
    """
    rate = shape / centre
    lean = mean - rate * variance
    root = (lean**2 + 4 * shape * variance).sqrt()
    peak = torch.where(lean > 0, (lean + root) / 2, 2 * shape * variance / (root - lean))
    bend = peak**2 / variance
    width = (bend + shape).rsqrt().clamp(max=1)
    grid = torch.linspace(-7, 3, 48, dtype=peak.dtype, device=peak.device)
    moments = []
    for part in zip(*(x.flatten().split(2**12) for x in (shape, bend, width)), strict=True):
        power, square, step = (x[:, None] for x in part)
        logs = step * grid.sinh()
        change = logs.expm1()  # x / peak − 1
        density = (power * (logs - change)).addcmul_(square * change, change, value=-0.5)
        density = density.clamp_(min=-300).exp_().mul_(grid.cosh() * (grid[1] - grid[0]))
        moments.append(
            torch.stack([density.sum(1), density.mul_(change).sum(1), density.mul_(change).sum(1)])
        )
    mass, first, second = torch.cat(moments, 1).view(3, *peak.shape)
    first, second = first / mass, second / mass
    at_peak = shape * (rate * peak).log() - rate * peak - shape.lgamma()
    at_peak -= ((peak - mean) ** 2 / variance + (2 * math.pi * variance).log()) / 2
    return at_peak + (mass * width).log(), peak * (1 + first), peak**2 * (second - first**2)
