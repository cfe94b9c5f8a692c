"""Allowing for a pixel's or a token's neighbours, whose classes change with the mix too.

A network that sees past a region's edge scores each pixel a little like those around it. Where a
class grows, every other class is then scored more like it, which the confusion matrix of single
pixels takes for a still larger shift. Whole examples show the full response: their mean scores are
regressed on their shares of each class, and the estimated shift is divided by the excess.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.inputs import logs_of
from ..core.rows import DENSE_CLASSES
from ..diagnostics.shift_tests import ShiftTest
from ..estimators.base import Estimator, Evidence, Fit
from ..estimators.shrinkage import posterior_mix
from ..results.estimate import Estimate
from ..results.statistics import fitted

MOST_EXAMPLES, FEWEST_EXAMPLES = 4096, 8
# Standard errors of the excess. A network that scores each position alone keeps its estimate, but
# correcting too little costs far less than correcting too much.
CLEAR, LIKELY = 2.5, 1.0
# These were chosen on small networks over regions of 1 to 8 pixels a side.
RULING = 1.5  # a ratio past which neither alignment nor weights were of use
CURVATURE = 0.25  # of the excess: how far it may be off at a mix far from validation's examples
MISFIT = 1.3  # the check's distance that a new mix can cause, for each unit of excess


def example_sums(scores: Tensor, labels: Tensor, counted: Tensor, inputs: str) -> Tensor | None:
    """[n, 2, K] each example's rows of each class and its summed probabilities.

    From scores [n, ..., K] and the rest without K. None for too many classes.
    """
    if scores.shape[-1] > DENSE_CLASSES:
        return None
    labels, counted = labels.reshape(len(scores), -1), counted.reshape(len(scores), -1)
    probs = logs_of(scores.detach().flatten(0, -2), inputs).exp().unflatten(0, labels.shape)
    sums = probs.where(counted[..., None], 0).sum(1)
    classes = labels.long().clamp(0, sums.shape[1] - 1)
    return torch.stack([torch.zeros_like(sums).scatter_add_(1, classes, counted.to(sums)), sums], 1)


class Response(NamedTuple):
    """How far the mean scores move with the mix, over what the confusion matrix says."""

    ratio: float
    error: float  # standard

    def exceeds_one(self, errors: float) -> bool:
        return self.ratio > 1.001 + errors * self.error

    @property
    def is_ruling(self) -> bool:
        return self.ratio > RULING and self.exceeds_one(CLEAR)

    def explains(self, test: ShiftTest) -> bool:
        """Whether the check's misfit may be the neighbours' doing, and no change of the inputs."""
        excess = min(self.ratio + 2 * self.error, RULING) - 1
        return self.is_ruling or test.distance < MISFIT * excess


def response_of(examples: Tensor, evidence: Evidence) -> Response | None:
    """From the validation rows' `example_sums`; None where they cannot tell."""
    counts, sums = examples[examples[:, 0].sum(1) > 0].cpu().double().unbind(1)
    if len(counts) < FEWEST_EXAMPLES or evidence.soft is None:
        return None
    rates = (evidence.soft.first[:-1] / evidence.counts.clamp(min=1)[:, None]).cpu()
    sizes = counts.sum(1, keepdim=True)
    moves = counts / sizes - counts.sum(0) / sizes.sum()
    explained = (moves * (moves @ rates) * sizes).sum(1)
    left = (moves * (sums - counts @ rates)).sum(1)
    if explained.sum() < 1e-6 * len(counts):  # all examples have one mix, or the scores say nothing
        return None
    excess = left.sum() / explained.sum()
    variance = (left - excess * explained).square().sum() / explained.sum() ** 2
    variance = variance * len(counts) / (len(counts) - 3)
    return Response(1 + float(excess), float(variance.sqrt()))


class InContext:
    """`method`, with its shift from the validation mix divided by the `response`."""

    def __init__(self, method: Estimator, response: Response) -> None:
        self.method, self.response = method, response
        self.name, self.needs, self.max_classes = method.name, method.needs, method.max_classes

    def fit(self, evidence: Evidence) -> Fit:
        fit, (ratio, error) = fitted(self.method, evidence), self.response
        variance = error**2 + (CURVATURE * (ratio - 1)) ** 2
        noise = fit.computed_noise()
        start = evidence.counts[evidence.known] / evidence.counts.sum()
        shift = (noise.centre - start) / ratio
        of_ratio = shift.outer(shift) if noise.from_validation.ndim == 2 else shift**2
        noise = replace(
            noise,
            centre=start + shift,
            from_validation=(noise.from_validation + variance * of_ratio) / ratio**2,
            from_target=noise.from_target / ratio**2,
        )
        posterior = fit.posterior and posterior_mix(noise, evidence)
        prior = posterior.rows_mix if posterior else noise.centre.clamp(min=0)
        return replace(fit, prior=prior / prior.sum(), noise=noise, posterior=posterior)


def tempered(estimate: Estimate, response: Response) -> Estimate:
    """`estimate`, which corrects for only a part of the shift; and trains so, if neighbours rule.

    Through them, the target's scores lean toward its mix already, and more would cost accuracy.
    """
    findings, start = estimate.findings, estimate.findings.evidence.known_prior
    if response.exceeds_one(LIKELY) and findings.alignment is None:  # which takes that leaning out
        # One more power where `InContext` has not divided the shift already.
        whole, power = findings.posterior, 2 if response.exceeds_one(CLEAR) else 3
        share = response.ratio**-power
        population = start.lerp(whole.population, share if response.is_ruling else 1.0)
        findings.posterior = replace(
            whole, rows_mix=start.lerp(whole.rows_mix, share), population=population
        )
    return estimate
