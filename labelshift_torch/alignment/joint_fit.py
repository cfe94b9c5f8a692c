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
from ..core.randomness import drawn
from ..estimators.base import Evidence, Noise, Posterior
from ..estimators.shrinkage import posterior_mix
from .features import Features
from .scoring import Affine

# Sizes of a change, with their prior odds. At size 1 the shift is one standard deviation within a
# class, and the scale changes by a factor of e. These and the constants below were chosen on the
# image changes of scripts/benchmark_real_shifts.py, where halving or doubling one moves little.
SIZES = (0.015, 0.03, 0.06, 0.12, 0.24, 0.48, 0.96)
SIZE_ODDS = (1.0, 1.0, 1.0, 1.0, 0.5, 0.1, 0.01)
OWN_SCALE = 0.3  # how far one class's scale strays from the common one
MISFITS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)  # in each feature's standard deviations
MISFIT_PER_SIZE = 0.05  # no real change is exactly a shift and a scale
MIX_VARIANCES = (0.003, 0.05, 1.0)  # of a class's share, over that share
VAGUE_VARIANCE = 20.0
STEPS = 6
WIDEST_LOG_SCALE = 1.5
PROBE = 0.5  # standard deviations of the noise by which its effect is measured
RIDGE = 0.003
EVIDENCE_TEMPERATURE = 2.0  # the evidence is that of a linearised model, and so overconfident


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


def fit_jointly(
    source: Tensor, labels: Tensor, target: Tensor, unaligned_mix: Tensor, evidence: Evidence
) -> JointFit:
    """From centred log-likelihoods [n, k] and [m, k] of the known classes, and `labels` below k.

    A moved mean is either a new mix or a shift of all rows, and each is a local optimum. The fit
    starts from both, and averages the two answers by their evidence.
    """
    problem = _Equations(source, labels, target, evidence)
    whole, zero = problem.whole_change, torch.zeros_like(unaligned_mix)
    starts = (Change(zero, zero, zero[0]), unaligned_mix), (whole, evidence.known_prior)
    ends = [problem.solve(*start) for start in starts]
    odds = (torch.stack([end.log_evidence for end in ends]) / EVIDENCE_TEMPERATURE).softmax(0)

    def average(parts: list[Tensor]) -> Tensor:
        return odds @ torch.stack(parts)

    scales = [(-end.change.log_scale).exp() for end in ends]
    shifts = [
        problem.mean - (problem.mean + end.change.shift) * scale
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


class _Step(NamedTuple):
    change: Change
    posterior: Posterior
    log_evidence: Tensor
    squared_misfit: Tensor


class _Equations:
    """The target's mean features are the changed source's, at the target's mix."""

    def __init__(self, source: Tensor, labels: Tensor, target: Tensor, evidence: Evidence) -> None:
        self.evidence, self.labels, classes = evidence, labels, source.shape[1]
        self.members = torch.nn.functional.one_hot(labels, classes).to(source)
        self.counts = self.members.sum(0).clamp(min=1)
        weights = (evidence.known_prior / self.counts)[labels]
        self.mean = weights @ source
        self.source, self.target_rows = source - self.mean, len(target)
        within = self._within(source)
        self.spread = _matrix_root(within.mT @ within / len(source))
        size = 2, *source.shape
        self.noise = drawn(torch.randn, *size, seed=evidence.seed, device=source.device)
        self.noise = self.noise.to(source) @ self.spread

        # The features are laid over the target, so that they resolve it wherever it has moved to.
        sizes = (weights @ self.source**2).sum(), target.var(0, correction=0).sum()
        unit = ((sizes[1] + 1e-18) / (sizes[0] + 1e-18)).sqrt().clamp(0.1, 10)
        self.features = Features(target.mean(0), unit, self.mean)
        self.whole_change = Change(target.mean(0) - self.mean, unit.log().expand(classes), 0 * unit)
        seen = self.features(target)
        self.observed = seen.mean(0)
        within = self._within(self.features(self._changed(self.whole_change)))
        covariance = (within.mT / (classes * self.counts[labels])) @ within
        covariance = (covariance + seen.mT.cov(correction=0)) / 2
        ridge = RIDGE + len(covariance) / (len(source) + len(target))
        covariance = squares.plus_diagonal(covariance, ridge * covariance.diagonal() + 1e-12)
        self.root = torch.linalg.cholesky(covariance)

        shares = (evidence.known_prior + 1 / classes) / 2
        self.moves = _matrix_root(shares.diag() - shares.outer(shares))  # of the mix, summing to 0

    def _class_means(self, table: Tensor) -> Tensor:
        return self.members.mT @ table / self.counts[:, None]

    def _within(self, table: Tensor) -> Tensor:
        return table - self._class_means(table)[self.labels]

    def _changed(self, change: Change) -> Tensor:
        noisy = self.source + self.noise[0] * change.noise_variance.sqrt()
        return noisy * change.log_scale.exp() + self.mean + change.shift

    def solve(self, change: Change, mix: Tensor) -> _Step:
        for _ in range(STEPS):
            step = self._step(change, mix)
            change, mix = step.change, step.posterior.rows_mix
        return step

    def _linearised(self, change: Change, mix: Tensor) -> tuple[Tensor, ...]:
        """Whitened: gap ≈ means (mix − source mix) + jacobian θ, for θ as in `_unpacked`."""
        rows, features = self._changed(change), self.features
        weights = ((0.95 * mix + 0.05 / len(mix)) / self.counts)[self.labels]
        values, probe = features(rows), PROBE * self.noise[1] * change.log_scale.exp()
        by_shift = features.jacobian(rows, weights, torch.ones_like(rows))
        by_scale = features.jacobian(rows, weights, rows - self.mean - change.shift)
        by_noise = weights @ ((features(rows + probe) + features(rows - probe)) / 2 - values)
        by_noise = by_noise / PROBE**2
        means = self._class_means(values).mT
        gap = self.observed - means @ self.evidence.known_prior + by_shift @ change.shift
        gap = gap + by_scale @ change.log_scale + by_noise * change.noise_variance
        columns = by_shift @ self.spread, OWN_SCALE * by_scale, by_scale.sum(1), by_noise
        return tuple(
            torch.linalg.solve_triangular(self.root, part, upper=False)
            for part in (gap[:, None], means, torch.column_stack(columns))
        )

    def _unpacked(self, parameters: Tensor) -> Change:
        shift, own, common, noise = parameters.split([len(self.mean), len(self.mean), 1, 1])
        log_scale = (common + OWN_SCALE * own).clamp(-WIDEST_LOG_SCALE, WIDEST_LOG_SCALE)
        return Change(self.spread @ shift, log_scale, noise[0].clamp(min=0))

    def _step(self, change: Change, mix: Tensor) -> _Step:
        gap, means, jacobian = self._linearised(change, mix)
        source_prior, effects = self.evidence.known_prior, self.evidence.kept_design_effects
        sampling = effects[0] * (mix**2 / self.counts).sum() + effects[1] / self.target_rows
        grid = _Grid(jacobian, sampling)
        columns = torch.cat([means @ self.moves, gap], 1)
        log_joint = grid.log_prior + _log_marginals(grid.grams(columns), 1 / self.target_rows)
        belief = log_joint.softmax(0)

        # With the change integrated out, the gap is one noisy measurement of the mix.
        gram = grid.typical_gram(columns, belief)
        inverse = squares.inverse(squares.plus_diagonal(gram[:-1, :-1], 1 / VAGUE_VARIANCE))
        centre = source_prior + self.moves @ inverse @ gram[:-1, -1]
        covariance = squares.sandwich(self.moves, inverse)
        noise = Noise(centre, covariance, torch.zeros_like(covariance))
        posterior = posterior_mix(noise, self.evidence)
        impossible = (centre.clamp(max=0) ** 2 / covariance.diagonal()).sum() / 2

        residual = gap[:, 0] - means @ (posterior.rows_mix - source_prior)
        parameters = grid.parameters(residual, belief)
        left = (residual - jacobian @ parameters).square().sum()
        excess = (left - sampling * (len(gap) - 2 * len(mix))).clamp(min=0)
        log_evidence = log_joint.logsumexp(0) - impossible
        return _Step(self._unpacked(parameters), posterior, log_evidence, excess)


class _Grid:
    """For each size of the change and of the misfit, the noise a I + size² J Jᵀ of the gap."""

    def __init__(self, jacobian: Tensor, sampling: Tensor) -> None:
        self.left, self.singular, self.right = torch.linalg.svd(jacobian, full_matrices=False)
        sizes, misfits, odds = map(jacobian.new_tensor, (SIZES, MISFITS, SIZE_ODDS))
        self.sizes, misfits = torch.cartesian_prod(sizes**2, misfits**2).mT
        self.floor = sampling + misfits + MISFIT_PER_SIZE**2 * self.sizes
        self.variances = self.floor[:, None] + self.sizes[:, None] * self.singular**2
        others = len(jacobian) - len(self.singular)
        log_determinant = self.variances.log().sum(1) + others * self.floor.log()
        self.log_prior = odds.log().repeat_interleave(len(MISFITS)) - log_determinant / 2

    def _grams(self, columns: Tensor, floor: Tensor, variances: Tensor) -> Tensor:
        along = self.left.mT @ columns
        across = columns - self.left @ along
        return across.mT @ across / floor[:, None, None] + (along.mT / variances[:, None]) @ along

    def grams(self, columns: Tensor) -> Tensor:
        """columnsᵀ noise⁻¹ columns at each point of the grid."""
        return self._grams(columns, self.floor, self.variances)

    def typical_gram(self, columns: Tensor, belief: Tensor) -> Tensor:
        """The same for the geometric mean of the noise."""
        floor, variances = ((belief[None] @ v.log()).exp() for v in (self.floor, self.variances))
        return self._grams(columns, floor, variances)[0]

    def parameters(self, residual: Tensor, belief: Tensor) -> Tensor:
        """The posterior mean of the change that `residual` shows."""
        gains = (belief * self.sizes) @ (self.singular / self.variances)
        return (gains * (residual @ self.left)) @ self.right


def _log_marginals(grams: Tensor, least_variance: float) -> Tensor:
    """Of the gap, the last column of `grams`, with the move of the mix integrated out."""
    classes, found = grams.shape[1] - 1, []
    for variance in MIX_VARIANCES:
        matrix = (variance + least_variance) * grams[:, :-1, :-1]
        matrix.diagonal(0, 1, 2).add_(1)
        root = torch.linalg.cholesky(matrix)
        fitted = torch.linalg.solve_triangular(root, grams[:, :classes, -1:], upper=False)
        left = grams[:, -1, -1] - (variance + least_variance) * fitted.square().sum((1, 2))
        found.append(-left / 2 - root.diagonal(0, 1, 2).log().sum(1))
    return torch.stack(found).logsumexp(0)


def _matrix_root(square: Tensor) -> Tensor:
    values, axes = torch.linalg.eigh(square)
    return axes * values.clamp(min=0).sqrt() @ axes.mT
