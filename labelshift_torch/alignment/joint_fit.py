"""Estimate a change of the inputs together with the class mix.

A target row's log-likelihoods are taken to be those of a source row of its class, with noise added,
then scaled and shifted in each column. The change and the mix are fitted by the generalised method
of moments (Hansen 1982), in Gauss-Newton steps. The change has a normal prior, and what it leaves
unexplained counts as further noise. The sizes of both are averaged over a grid by their evidence,
so a change that the data cannot tell from a new mix widens the answer and does not bend it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import squares
from ..core.counts import class_counts
from ..core.numerics import as_working_table, many_small_steps
from ..core.randomness import drawn
from ..core.sums import add_rows
from ..estimators.base import Evidence, Noise, Posterior
from ..estimators.shrinkage import posterior_mix
from .change_prior import SizeGrid, log_marginals
from .features import ChangeFeatures, weighted_sum
from .scoring import Affine

# Chosen on the changed images and the sites of scripts/benchmark_real_shifts.py.
OWN_SCALE = 0.3  # how far one class's scale strays from the common one
STEPS = 3  # from each start, and as many again from where that ends
RIDGE = 0.003
EVIDENCE_TEMPERATURE = 2.0  # the evidence is that of a linearised model, and so overconfident

PASSES = 100  # over the rows, at the least
VAGUE_VARIANCE = 20.0  # of a share, over that share: it only keeps unseen directions finite
WIDEST_LOG_SCALE = 1.5
PROBE = 0.5  # standard deviations of the noise by which its effect is measured
SAME_END = 0.04  # the summed difference of two mixes that count as one optimum
NEGLIGIBLE = 0.02  # the belief in a start below which it is not refined


class Change(NamedTuple):
    """target = (source − its mean + noise) · exp(log_scale) + that mean + shift."""

    shift: Tensor  # [k]
    log_scale: Tensor  # [k]
    noise_variance: Tensor  # over the variance within a class


@dataclass(frozen=True)
class JointFit:
    aligning: Affine  # takes the target's log-likelihoods back to the source's
    posterior: Posterior
    misfit: float  # the distance that is left, in standard deviations of one row


class _Step(NamedTuple):
    change: Change
    posterior: Posterior
    log_evidence: Tensor
    squared_misfit: Tensor


def fit_jointly(
    source: Tensor, labels: Tensor, target: Tensor, unaligned_mix: Tensor, evidence: Evidence
) -> JointFit:
    """From centred log-likelihoods [n, k] and [m, k] of the known classes, and `labels` below k.

    A moved mean is either a new mix or a shift of all rows, and each is a local optimum. The fit
    starts from both, with one set of features so that their evidence compares. Each end is then
    refined with features that suit it, and the two are averaged.
    """
    sides, zero = _Sides(source, labels, target, evidence), torch.zeros_like(unaligned_mix)
    whole = sides.change_without_new_mix()
    starts = (Change(zero, zero, zero[0]), unaligned_mix), (whole, evidence.known_prior)
    common = _Equations(sides, whole, torch.ones_like(zero) / len(zero))
    ends = [common.solve(*start) for start in starts]
    belief = (torch.stack([end.log_evidence for end in ends]) / EVIDENCE_TEMPERATURE).softmax(0)
    if (ends[0].posterior.rows_mix - ends[1].posterior.rows_mix).abs().sum() < SAME_END:
        ends, belief = [ends[int(belief.argmax())]], belief.new_ones(1)
    for index, (change, posterior, *_) in enumerate(ends):
        if belief[index] > NEGLIGIBLE:
            mix = posterior.rows_mix
            ends[index] = _Equations(sides, change, mix).solve(change, mix)

    def average(parts: list[Tensor]) -> Tensor:
        return belief @ torch.stack(parts)

    scales = [(-end.change.log_scale).exp() for end in ends]
    shifts = [
        sides.mean - (sides.mean + end.change.shift) * scale
        for end, scale in zip(ends, scales, strict=True)
    ]
    mixes = [end.posterior for end in ends]
    population = average([mix.population for mix in mixes])
    variance = average([mix.variance + (mix.population - population) ** 2 for mix in mixes])
    return JointFit(
        Affine(average(scales), average(shifts)),
        Posterior(average([mix.rows_mix for mix in mixes]), population, variance),
        float(average([end.squared_misfit for end in ends]).sqrt()),
    )


class _Sides:
    """The rows of both sides, and how the source's would look after a change."""

    def __init__(self, source: Tensor, labels: Tensor, target: Tensor, evidence: Evidence) -> None:
        self.evidence, self.labels = evidence, labels
        self.counts = class_counts(labels, source.shape[1]).clamp(min=1)
        self.mean = evidence.known_prior @ self.class_means(source)
        within = self.within(source)
        self.spread = _matrix_root(within.mT @ within / len(source))
        noise = drawn(torch.randn, 2, *source.shape, seed=evidence.seed, device=source.device)
        tables = source - self.mean, target, *(noise.to(source) @ self.spread)
        self.source, self.target, *self.noise = (as_working_table(t, PASSES) for t in tables)
        shares = (evidence.known_prior + 1 / len(self.counts)) / 2
        self.moves = _matrix_root(shares.diag() - shares.outer(shares))  # of the mix, summing to 0

    def class_means(self, table: Tensor) -> Tensor:
        sums = table.new_zeros(len(self.counts), table.shape[1])
        add_rows(sums, self.labels, table)
        return sums / self.counts[:, None]

    def within(self, table: Tensor) -> Tensor:
        return table - self.class_means(table).to(table)[self.labels]

    def changed(self, change: Change) -> Tensor:
        noisy = self.source.add(self.noise[0], alpha=float(change.noise_variance) ** 0.5)
        scale, centre = change.log_scale.exp().to(noisy), (self.mean + change.shift).to(noisy)
        return noisy.mul_(scale).add_(centre)

    def change_without_new_mix(self) -> Change:
        """The shift and the common scale that give the source the target's mean and variance."""
        before = (self.evidence.known_prior @ self.class_means(self.source**2)).sum()
        ratio = (self.target.double().var(0, correction=0).sum() + 1e-18) / (before + 1e-18)
        log_scale = (ratio.log() / 2).clamp(-WIDEST_LOG_SCALE, WIDEST_LOG_SCALE)
        shift = self.target.mean(0, dtype=torch.float64) - self.mean
        return Change(shift, log_scale.expand_as(shift), torch.zeros_like(ratio))


class _Equations:
    """The target's mean features are the changed source's, at the target's mix.

    The features are those that tell the classes apart best near `change` and `mix`.
    """

    def __init__(self, sides: _Sides, change: Change, mix: Tensor) -> None:
        self.sides, classes = sides, len(mix)
        offset = sides.mean + (0.8 * mix + 0.2 / classes).log()
        self.features = ChangeFeatures(
            sides.mean + change.shift, change.log_scale.mean().exp(), offset
        )
        seen = torch.cat(self.features(sides.target), 1)
        self.observed = seen.mean(0, dtype=torch.float64)
        seen -= self.observed.to(seen)
        within = sides.within(torch.cat(self.features(sides.changed(change)), 1))
        within *= (classes * sides.counts).rsqrt().to(within)[sides.labels, None]
        covariance = ((within.mT @ within).double() + (seen.mT @ seen) / len(seen)) / 2
        ridge = RIDGE + len(covariance) / (len(within) + len(seen))
        covariance = squares.plus_diagonal(covariance, ridge * covariance.diagonal() + 1e-12)
        self.root = torch.linalg.cholesky(covariance)

    @many_small_steps
    def solve(self, change: Change, mix: Tensor) -> _Step:
        for _ in range(STEPS):
            step = self._step(change, mix)
            change, mix = step.change, step.posterior.rows_mix
        return step

    def _linearised(self, change: Change, mix: Tensor) -> tuple[Tensor, ...]:
        """Whitened: gap ≈ means (mix − source mix) + jacobian θ, for θ as in `_unpacked`."""
        sides, features = self.sides, self.features
        rows = sides.changed(change)
        weights = ((0.95 * mix + 0.05 / len(mix)) / sides.counts).to(rows)[sides.labels]
        values, probe = features(rows), sides.noise[1] * (PROBE * change.log_scale.exp()).to(rows)
        by_shift = features.jacobian(values, weights[:, None])
        stretch = (rows - (sides.mean + change.shift).to(rows)).mul_(weights[:, None])
        by_scale = features.jacobian(values, stretch)
        probed = sum(weighted_sum(weights, features(rows.add(probe, alpha=a))) for a in (1, -1))
        by_noise = (probed / 2 - weighted_sum(weights, values)) / PROBE**2
        means = torch.cat([sides.class_means(table) for table in values], 1).mT
        gap = self.observed - means @ sides.evidence.known_prior + by_shift @ change.shift
        gap = gap + by_scale @ change.log_scale + by_noise * change.noise_variance
        columns = by_shift @ sides.spread, OWN_SCALE * by_scale, by_scale.sum(1), by_noise
        return tuple(
            torch.linalg.solve_triangular(self.root, part, upper=False)
            for part in (gap[:, None], means, torch.column_stack(columns))
        )

    def _unpacked(self, parameters: Tensor) -> Change:
        classes = len(self.sides.mean)
        shift, own, common, noise = parameters.split([classes, classes, 1, 1])
        log_scale = (common + OWN_SCALE * own).clamp(-WIDEST_LOG_SCALE, WIDEST_LOG_SCALE)
        return Change(self.sides.spread @ shift, log_scale, noise[0].clamp(min=0))

    def _step(self, change: Change, mix: Tensor) -> _Step:
        sides = self.sides
        gap, means, jacobian = self._linearised(change, mix)
        source_prior, effects = sides.evidence.known_prior, sides.evidence.kept_design_effects
        sampling = effects[0] * (mix**2 / sides.counts).sum() + effects[1] / len(sides.target)
        grid = SizeGrid(jacobian, sampling)
        columns = torch.cat([means @ sides.moves, gap], 1)
        log_joint = grid.log_prior + log_marginals(grid.grams(columns), 1 / len(sides.target))
        belief = log_joint.softmax(0)

        # With the change integrated out, the gap is one noisy measurement of the mix.
        gram = grid.typical_gram(columns, belief)
        inverse = squares.inverse(squares.plus_diagonal(gram[:-1, :-1], 1 / VAGUE_VARIANCE))
        centre = source_prior + sides.moves @ inverse @ gram[:-1, -1]
        covariance = squares.sandwich(sides.moves, inverse)
        noise = Noise(centre, covariance, torch.zeros_like(covariance))
        posterior = posterior_mix(noise, sides.evidence)
        impossible = (centre.clamp(max=0) ** 2 / covariance.diagonal()).sum() / 2

        residual = gap[:, 0] - means @ (posterior.rows_mix - source_prior)
        parameters = grid.parameters(residual, belief)
        left = (residual - jacobian @ parameters).square().sum()
        excess = (left - sampling * (len(gap) - 2 * len(mix))).clamp(min=0)
        log_evidence = log_joint.logsumexp(0) - impossible
        return _Step(self._unpacked(parameters), posterior, log_evidence, excess)


def _matrix_root(square: Tensor) -> Tensor:
    values, axes = torch.linalg.eigh(square)
    return axes * values.clamp(min=0).sqrt() @ axes.mT
