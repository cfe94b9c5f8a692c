"""Shrink an estimated mix by its own noise, under a prior on shifts that the data chooses.

Each hypothesis says that the target's shares are gamma variables around a centre (the source mix or
the uniform one, with up to two classes set free) that sum to 1, and says how far they spread.
Expectation propagation (Minka 2001) gives each one's posterior and evidence, for averaging them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import squares
from ..core.rows import DENSE_CLASSES
from .base import Evidence, Noise, Posterior

CONCENTRATIONS = (0.05, 0.15, 0.4, 1.0, 3.0, 10.0, 40.0, 1e4)  # from sparse mixes to no shift
FREE_CLASSES, SEARCH_CONCENTRATION = 2, 10.0
FREE_PRECISION = 4.0  # a free share that the data cannot fix stays where it was
SWEEPS, SCREENING_SWEEPS, FINALISTS = 10, 3, 8


class Hypotheses(NamedTuple):
    centre: Tensor  # [H, k]
    concentration: Tensor  # [H, k]
    log_prior: Tensor  # [H]


def posterior_mix(noise: Noise, evidence: Evidence) -> Posterior:
    rows, classes = evidence.num_target, len(noise.centre)
    if classes == 1:
        return Posterior(noise.centre, noise.centre, torch.zeros_like(noise.centre))
    covariance = noise.covariance
    if classes > DENSE_CLASSES:
        covariance = squares.diagonal(covariance)
    # The floor stands for rounding to whole rows, and keeps exact estimates well posed.
    floor = 1e-4 / rows**2 + 1e-12 * squares.diagonal(covariance).max()
    covariance = squares.plus_diagonal((covariance + covariance.t()) / 2, floor)
    hypotheses = _hypotheses(noise.centre, covariance, evidence)
    (centre, concentration, _), belief, mean, variance = _propagate(
        hypotheses, noise.centre, covariance, rows
    )
    # Given the rows' counts, the population's share is again a gamma variable.
    rate = concentration / centre + rows
    population = (concentration + rows * mean) / rate
    spread = (
        population * (1 - population).clamp(min=1 / rows) / rate + variance * (rows / rate) ** 2
    )
    rows_mix, average = belief @ mean, belief @ population
    spread = belief @ (spread + (population - average) ** 2)
    return Posterior(rows_mix / rows_mix.sum(), average / average.sum(), spread)


def _hypotheses(seen: Tensor, covariance: Tensor, evidence: Evidence) -> Hypotheses:
    classes, rows = len(seen), evidence.num_target
    source, uniform = evidence.known_prior, torch.full_like(seen, 1 / classes)
    exact = torch.zeros_like(seen)
    bases = [(source, 1 / evidence.counts[evidence.known] if evidence.prior_is_sampled else exact)]
    if evidence.prior_is_sampled or not torch.allclose(source, uniform):
        bases.append((uniform, exact))
    looseness = 1 / seen.new_tensor(CONCENTRATIONS)[:, None]
    found = []
    for base, doubt in bases:
        for count, (centre, free, variance) in enumerate(_freed(base, seen, covariance, rows)):
            # A free share pays for being chosen, and for being fitted from a flat prior.
            spread = variance + (centre / rows + centre**2 * (looseness + doubt)) * (1 - centre)
            fitted = ((2 * math.pi * spread).log().clamp(max=0) * free).sum(1) / 2
            log_prior = fitted - math.log(math.comb(classes, count)) - count
            found.append((centre.expand_as(spread), 1 / (looseness + doubt), log_prior))
    return Hypotheses(*(torch.cat(parts) for parts in zip(*found, strict=True)))


def _freed(
    base: Tensor, seen: Tensor, covariance: Tensor, rows: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """`base`, then with one and two classes set free: the centre, which they are, and their noise.

    They are chosen and fitted by generalised least squares with the rest held near `base`. Where
    classes are hard to tell apart, the entries of `seen` itself are mostly noise.
    """
    own = base / rows + base**2 / SEARCH_CONCENTRATION
    precision = squares.inverse(squares.plus_diagonal(covariance, own))
    centre, free = base, torch.zeros_like(seen, dtype=torch.bool)
    yield centre, free, torch.zeros_like(seen)
    for _ in range(min(FREE_CLASSES, len(seen) - 2)):
        # Each class's gain in fit from a step toward or away from its corner of the simplex.
        pull, middle = squares.times(precision, seen - centre), squares.times(precision, centre)
        slope = pull - pull @ centre
        bend = squares.diagonal(precision) - 2 * middle + middle @ centre
        step = (slope / bend).maximum(-centre / (1 - centre)).clamp(max=1)
        gain = (step * (2 * slope - step * bend)).masked_fill(free, -math.inf)
        free = free.index_fill(0, gain.argmax(), True)

        rest, chosen = base * ~free / (base * ~free).sum(), free.nonzero()[:, 0]
        steps = torch.nn.functional.one_hot(chosen, len(seen)) - rest
        weighed = squares.times(precision, steps.mT).mT
        spread = squares.inverse(squares.plus_diagonal(weighed @ steps.mT, FREE_PRECISION))
        shares = spread @ (weighed @ (seen - rest) + FREE_PRECISION * base[chosen])
        shares = shares.clamp(0.5 / rows, 0.99)
        centre = (rest * (1 - shares.sum()).clamp(min=0.01)).index_copy(0, chosen, shares)
        centre = centre / centre.sum()
        variance = (spread.diagonal() - own[chosen]).clamp(min=0)
        yield centre, free, torch.zeros_like(seen).index_copy(0, chosen, variance)


def _propagate(
    hypotheses: Hypotheses, seen: Tensor, covariance: Tensor, rows: int
) -> tuple[Hypotheses, Tensor, Tensor, Tensor]:
    """The likely hypotheses, their probabilities, and under each the rows' mix's mean and variance.

    `covariance` leaves the shares' sum no freedom, which holds them to 1. A diagonal one does not,
    but then classes are many, each is on its own, and one sweep is exact.
    """
    site_variance, site_mean = None, hypotheses.centre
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
            best = log_evidence.topk(FINALISTS).indices
            hypotheses = Hypotheses(*(part[best] for part in hypotheses))
            site_mean, site_variance = site_mean[best], site_variance[best]
    return hypotheses, log_evidence.softmax(0), mean, variance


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
