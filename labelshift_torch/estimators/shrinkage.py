"""Shrink an estimated mix by its own noise, under a heavy-tailed prior on how far classes move.

Each class's share has a beta prior around its source share. One concentration, which the data
chooses, says how far most classes move, and any class may instead move freely. Expectation
propagation (Minka 2001) turns the correlated noise into one measurement for each class.
"""

from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..calibration.training_mix import unevenness
from ..core import squares
from ..core.numerics import many_small_steps
from ..core.rows import DENSE_CLASSES
from ..solvers.simplex import solve_simplex
from .base import Evidence, Noise, Posterior
from .quadrature import BetaMixture, Measurement

# These four were chosen on scripts/benchmark_accuracy.py, where doubling any of the last three
# moves the error by about 1%. A concentration is 1 / the variance of a class's log odds.
CONCENTRATIONS = (1e4, 100.0, 30.0, 10.0, 3.0, 1.0, 0.5, 0.1)  # from no shift to sparse mixes
NO_SHIFT_ODDS = 12.0  # against each other concentration
OUTLIERS = 0.3  # classes that are expected to move freely, as under the last two concentrations
FORGETTING = 2.0  # the concentration at which the source mix is half forgotten
LEVEL = 0.05  # of the test for a clear move, over all classes
RAMP = 0.3  # standard deviations over which that test's verdict is phased in
MOST_SWEEPS = 30
SETTLED = 0.1  # standard deviations of the noise that a share may still move in a sweep


def posterior_mix(noise: Noise, evidence: Evidence) -> Posterior:
    """The mix of least expected total variation, except that clear moves are not shrunk."""
    if len(noise.centre) == 1:
        return Posterior(noise.centre, noise.centre, torch.zeros_like(noise.centre))
    rows_mix, population, variance, settled = _propagate(noise, evidence.known_prior, evidence)
    rows_mix, population = rows_mix / rows_mix.sum(), population / population.sum()
    return Posterior(rows_mix, population, variance.clone(), settled)


@many_small_steps
def _propagate(
    noise: Noise, source: Tensor, evidence: Evidence
) -> tuple[Tensor, Tensor, Tensor, bool]:
    seen, rows, classes = noise.centre, evidence.effective_target_rows, len(source)
    covariance, concentrations = _covariance(noise, rows), seen.new_tensor(CONCENTRATIONS)
    log_odds_variance = 1 / concentrations + _source_variance(evidence)[:, None]
    forgotten = 1 / (1 + (concentrations / FORGETTING) ** 2)

    sites, mix, typical = _start(noise, covariance, source, rows)
    for sweep in range(MOST_SWEEPS):
        measured, independent = _cavities(noise, covariance, sites, mix)
        unmoved = _unmoved_shares(source, mix, typical)[:, None]
        mean = unmoved * (1 - forgotten) + forgotten / classes
        prior = BetaMixture(mean, 1 / (mean * (1 - mean) * log_odds_variance), rows)
        log_evidence, means, variances = prior.moments(measured)
        weights = _responsibilities(log_evidence, independent)
        share = torch.linalg.vecdot(weights, means)
        variance = torch.linalg.vecdot(weights, variances + (means - share[:, None]) ** 2)

        # Near the modes and not the means, or vague priors would drag the other classes along.
        modes = torch.linalg.vecdot(normalize(weights**3, 1), means)
        previous, mix = mix, modes / modes.sum()
        still = (mix - previous) ** 2 <= SETTLED**2 * (squares.diagonal(covariance) + mix / rows)
        if settled := classes == 2 or (sweep > 0 and bool(still.all())):
            break
        step = min(0.7, 3 / (sweep + 1))  # ever shorter, since heavy tails can make sweeps cycle
        sites = sites.lerp(_sites(measured, share, variance), step)
        scatter = 1 / concentrations + (measured.variance[:, None] / unmoved + 1 / rows) / unmoved
        precision = (weights / scatter).sum(1) / source
        step = 1.0 if sweep < 4 else step
        typical, mix = typical.lerp(precision, step), previous.lerp(mix, step)

    alone = Measurement.of(noise, seen, squares.diagonal(covariance))
    chance = 1 / rows + 1 / prior.strength[:, 0]
    clear = _clearly_moved(alone, mean[:, 0], chance, float(evidence.effective_counts.sum()))
    rows_mix, population = _least_error_mixes(prior.quantiles(measured, weights))
    least = (share / 3).minimum(source)  # a median can be all but 0 where that is far from sure
    rows_mix, population = (
        part.lerp(measured.mean.maximum(part / 2).clamp(max=1), clear).maximum(least)
        for part in (rows_mix, population)
    )
    return rows_mix, population, variance + mix * (1 - mix) / rows, settled


def _covariance(noise: Noise, rows: float) -> Tensor:
    """The noise's covariance, scaled up if no mix at all comes near its centre.

    Otherwise a classifier that says nothing would send all the mass to the least bad class.
    """
    seen, covariance = noise.centre, noise.covariance
    if len(seen) > DENSE_CLASSES:
        covariance = squares.diagonal(covariance)
    # The floor stands for rounding to whole rows, and keeps exact estimates well posed.
    floor = 1e-4 / rows**2 + 1e-12 * squares.diagonal(covariance).max()
    covariance = squares.plus_diagonal((covariance + covariance.t()) / 2, floor)
    if seen.min() >= 0:
        return covariance
    if covariance.ndim == 1:
        return covariance * (seen.clamp(max=0) ** 2 / covariance).mean().clamp(min=1)
    precision = squares.inverse(covariance + covariance.diagonal().mean())
    found = solve_simplex(precision[None], (precision @ seen)[None], torch.ones_like(seen)[None])
    gap = found.weights[0] - seen
    return covariance * (gap @ precision @ gap / (len(seen) - 1)).clamp(min=1)


def _source_variance(evidence: Evidence) -> Tensor:
    """Of each source share's log odds, if that is known only from the validation labels."""
    counts = evidence.effective_counts[evidence.known]
    if not evidence.prior_is_sampled:
        return torch.zeros_like(counts)
    # Labels that are more even than chance would make them were balanced on purpose.
    return (1 / counts + 1 / (counts.sum() - counts)) * unevenness(counts).clamp(max=1)


def _start(
    noise: Noise, covariance: Tensor, source: Tensor, rows: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Sites, a mix, and which classes are typical, with the plainest outliers set free in turn.

    Where the noise is correlated, one outlier makes all its look-alikes seem to have moved too.
    """
    mix, typical = source, torch.ones_like(source)
    precision = 1 / (source**2 / 10 + source / rows)
    for _ in range(min(len(source) - 2, 3)):
        measured = _cavities(noise, covariance, torch.stack([mix * precision, precision]), mix)[0]
        squares_z, k = ((measured.mean - mix) ** 2 / (measured.variance + 1 / precision)).max(0)
        if squares_z < 9 or not typical[k]:
            break
        share = measured.mean[k].clamp(0.5 / rows, 0.99)
        mix = (mix * (1 - share) / (1 - mix[k])).index_fill(0, k, share)
        typical[k], precision[k] = 0, 0.02 / measured.variance[k]
    return torch.stack([mix * precision, precision]), mix, typical


def _cavities(
    noise: Noise, covariance: Tensor, sites: Tensor, mix: Tensor
) -> tuple[Measurement, Tensor | float]:
    """Each share, less the part of its noise that the other classes reveal; and what part of these
    measurements is independent. The others may all be scaled, as they are when this class moves.
    """
    seen = noise.centre
    if covariance.ndim == 1:
        return Measurement.of(noise, seen, covariance), 1.0
    precision = squares.inverse(covariance + (1 / sites[1]).diag() + 100 * mix.outer(mix))
    gain, residual = covariance @ precision, seen - sites[0] / sites[1]
    own = gain.diagonal() / precision.diagonal()
    mean = seen - gain @ residual + own * (precision @ residual)
    variance = covariance.diagonal() - (gain * covariance).sum(1) + own * gain.diagonal()
    scale = precision.diagonal().rsqrt()
    independent = len(seen) / squares.scaled(scale, precision, scale).square().sum()
    return Measurement.of(noise, mean, variance.maximum(1e-9 * covariance.diagonal())), independent


def _sites(measured: Measurement, mean: Tensor, variance: Tensor) -> Tensor:
    """The normal priors that give these posterior moments: [precision · mean, precision].

    Heavy tails ask for negative precisions; the bounds keep the sweeps stable. So does keeping
    each prior's mean a share, or a vague one far outside would pull the other classes without end.
    """
    own = 1 / measured.variance
    precision = (1 / variance - own).clamp(0.02 * own.minimum(1 / variance), 1e4 * own)
    centre = mean + (mean - measured.mean) * own / precision
    return torch.stack([centre.clamp(0, 1) * precision, precision])


def _unmoved_shares(source: Tensor, mix: Tensor, typical: Tensor) -> Tensor:
    """Each class's share if its weight were that of the other classes, averaged by `typical`."""
    terms = torch.stack([typical * mix, typical * source, mix])
    others = (terms.sum(1, keepdim=True) - terms).maximum(1e-15 * terms)
    share = source * others[0] / others[1]
    return (share / (share + others[2])).clamp(1e-12, 1 - 1e-12)


def _responsibilities(log_evidence: Tensor, independent: Tensor | float) -> Tensor:
    """The chance of each class's concentration [k, J], with the common one averaged out."""
    classes, mass = len(log_evidence), log_evidence.softmax(1) + 1e-150
    given_common = torch.ones_like(mass[0]).diag() * (1 - OUTLIERS / classes)
    given_common[:, -2:] += OUTLIERS / classes / 2
    fits = mass @ given_common.mT
    belief = (fits.log().sum(0) * independent).softmax(0)
    belief[0] *= NO_SHIFT_ODDS
    return (belief / belief.sum() / fits) @ given_common * mass


def _clearly_moved(
    measured: Measurement, unmoved: Tensor, chance: Tensor, validation_rows: float
) -> Tensor:
    """1 for each class that Bonferroni's test finds to have moved, and 0 well short of that.

    A prior is right on average, but the class that users look for is the exception to it.
    """
    variance = measured.variance_at(unmoved[:, None])[:, 0] + unmoved * (1 - unmoved) * chance
    critical = NormalDist().inv_cdf(1 - LEVEL / 2 / (len(unmoved) - 1))
    critical *= 1 + (critical**2 + 1) / max(1, validation_rows - len(unmoved))  # as Student's t
    return (((measured.mean - unmoved).abs() / variance.sqrt() - critical) / RAMP + 1).clamp(0, 1)


def _least_error_mixes(quantiles: Tensor) -> Tensor:
    """From [2, k, levels]. The expected absolute error is least with all shares at one level."""
    totals = quantiles.sum(1)
    parts = ((1 - totals[:, :-1]) / (totals.diff() + 1e-300)).clamp(0, 1)
    mixes = quantiles[..., 0] + (quantiles.diff() * parts[:, None]).sum(2)
    return mixes / mixes.sum(1, keepdim=True)
