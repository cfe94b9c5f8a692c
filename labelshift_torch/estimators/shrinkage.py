"""Shrink an estimated mix by its own noise, under a prior on shifts that the data chooses.

Each hypothesis says that the target's shares are gamma variables around a centre (the source mix or
the uniform one, with up to two classes set free) that sum to 1, and says how far they spread.
Expectation propagation (Minka 2001) gives each one's posterior and evidence, for averaging them.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core import squares
from ..core.rows import DENSE_CLASSES
from ..solvers.simplex import solve_simplex
from .base import Evidence, Noise, Posterior
from .propagation import Hypotheses, propagate

CONCENTRATIONS = (1e4, 40.0, 10.0, 3.0, 1.0, 0.4, 0.15, 0.05)  # from no shift to sparse mixes
FREE_CLASSES, SEARCH_CONCENTRATION = 2, 10.0
FREE_PRECISION = 4.0  # a free share that the data cannot fix stays where it was
BENEFIT_OF_DOUBT = 1.5  # the evidence is approximate, so a tie must not count against no shift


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
    covariance = covariance * _dispersion(noise.centre, covariance)
    hypotheses = _hypotheses(noise.centre, covariance, evidence)
    (centre, concentration, _), belief, mean, variance = propagate(
        hypotheses, noise.centre, covariance, rows
    )
    # Given the rows' counts, the population's share is again a gamma variable.
    rate = concentration / centre + rows
    population = (concentration + rows * mean) / rate
    spread = (
        population * (1 - population).clamp(min=1 / rows) / rate + variance * (rows / rate) ** 2
    )
    # No shift, the first hypothesis, keeps the share of its prior probability that the data leaves
    # it. So a classifier that says nothing gives weights of 1, not the average over all shifts.
    unrefuted = (belief[0] / hypotheses.log_prior.softmax(0)[0] * BENEFIT_OF_DOUBT).clamp(max=1)
    rows_mix, average = ((belief @ x).lerp(x[0], unrefuted) for x in (mean, population))
    spread = belief @ (spread + (population - average) ** 2)
    return Posterior(rows_mix / rows_mix.sum(), average / average.sum(), spread)


def _dispersion(seen: Tensor, covariance: Tensor) -> Tensor | float:
    """If no mix at all comes near `seen`, the noise must be larger than stated by that much.

    Otherwise a classifier that says nothing would send all the mass to the least bad class.
    """
    if seen.min() >= 0:
        return 1.0
    if covariance.ndim == 1:
        return (seen.clamp(max=0) ** 2 / covariance).mean().clamp(min=1)
    precision = squares.inverse(covariance + covariance.diagonal().mean())
    found = solve_simplex(precision[None], (precision @ seen)[None], torch.ones_like(seen)[None])
    gap = found.weights[0] - seen
    return (gap @ precision @ gap / (len(seen) - 1)).clamp(min=1)


def _hypotheses(seen: Tensor, covariance: Tensor, evidence: Evidence) -> Hypotheses:
    classes, rows = len(seen), evidence.num_target
    source, uniform = evidence.known_prior, torch.full_like(seen, 1 / classes)
    exact = torch.zeros_like(seen)
    bases = [(source, 1 / evidence.counts[evidence.known] if evidence.prior_is_sampled else exact)]
    if evidence.prior_is_sampled or not torch.allclose(source, uniform):
        bases.append((uniform, exact))
    # With few classes, propagation overrates the evidence of the very sparsest mixes.
    looseness = 1 / seen.new_tensor(CONCENTRATIONS)[:, None].clamp(min=0.5 / classes)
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
