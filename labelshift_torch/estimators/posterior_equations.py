"""A likelihood estimate as moment equations, which gives its noise and a check on calibration.

Let h(x) be the posterior at a mix near the target's. Its target mean is M q, where M[:, y] is the
mean of h in class y. The calibration predicts M smoothly, and the validation labels measure it
without bias. The two are blended by how clearly the labels contradict the prediction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.family import SAMPLE_ROWS
from ..calibration.fit import FittedCalibration, enough_of_each_class
from ..core import squares
from ..core.numerics import many_small_steps
from ..core.samples import at_most
from ..solvers.likelihood import Likelihood
from ..solvers.mixture import Mixture
from .base import Evidence, Noise
from .moments import smoothed

RIDGE = 1e-6


class ClassMeans(NamedTuple):
    """M, and the covariances that sampling within classes adds to M q and to the target's mean."""

    matrix: Tensor
    validation: Tensor
    target: Tensor


@dataclass(frozen=True)
class PosteriorEquations:
    evidence: Evidence
    calibration: FittedCalibration
    mixture: Mixture

    @property
    def target(self) -> Likelihood:
        return self.mixture.likelihood

    @cached_property
    def source(self) -> Likelihood:
        assert self.evidence.source is not None
        return self.calibration.likelihood(self.evidence.source)

    @cached_property
    def counts(self) -> Tensor:
        return self.source.rows.label_counts()

    @cached_property
    def samples(self) -> tuple[Likelihood, Likelihood]:
        """Of the source and the target, in float64: enough rows for what is smooth."""
        effects, seed = self.evidence.kept_design_effects, self.evidence.seed
        source = enough_of_each_class(self.source.rows, effects[0])
        target = at_most(self.target.rows, int(SAMPLE_ROWS * effects[1]), seed)
        first, second = (
            (side if rows is side.rows else self.calibration.likelihood(rows)).in_float64()
            for rows, side in ((source, self.source), (target, self.target))
        )
        return first, second

    @many_small_steps
    def noise(self, prior: Tensor, lean_on_calibration: bool) -> Noise:
        """One Newton step from the estimate `prior` [k], and its covariance.

        Without `lean_on_calibration`, M q is the measured one, so it holds for any calibration.
        """
        evidence, known = self.evidence, self.evidence.known
        mix = evidence.widen(smoothed(prior, evidence.effective_target_rows))
        unlabelled = len(self.target)
        rows = unlabelled + float(self.mixture.counts.sum())
        sizes, effects = self.counts.clamp(min=1), evidence.kept_design_effects
        shares = effects[0] * mix**2 / sizes, effects[1] * mix / max(unlabelled, 1)

        predicted, own_part = self._predicted(mix, shares)
        weights = (mix / sizes)[self.source.rows.labels]
        misfit = mix * (self.source.column_sums(weights / self.source.marginal(mix)) - 1)
        chi_square = (misfit**2 / (squares.diagonal(predicted.validation) + 1e-12))[known].mean()
        measured_part = (1 - 1 / chi_square).clamp(min=0)  # as by James and Stein
        matrix, validation, target = predicted
        if measured_part > 0:
            pairs = zip(predicted, self._measured(mix, shares), strict=True)
            matrix, validation, target = (a.lerp(b, measured_part) for a, b in pairs)

        share, fitted = unlabelled / rows, torch.zeros_like(validation)
        if lean_on_calibration:
            sample = self.samples[1].rows
            fitted = self.calibration.count_covariance(sample, mix) * (share / len(sample)) ** 2
            fitted = _capped(fitted, share**2 * validation, squares.diagonal(matrix)[known])
        else:
            measured_part = torch.ones_like(measured_part)
        posteriors = mix * self.target.column_sums(1 / self.target.marginal(mix).double())
        residual = (posteriors + self.mixture.counts) / rows - mix - share * measured_part * misfit
        validation = (1 - measured_part) ** 2 * fitted + share**2 * measured_part * validation
        matrix = squares.plus_diagonal(share * matrix, 1 - share + RIDGE)
        solver = squares.inverse(squares.restricted(matrix, known))
        errors = validation, share**2 * target
        covariances = [squares.sandwich(solver, squares.restricted(e, known)) for e in errors]
        covariances[0] += _unseen(solver)
        centre = mix[known] + squares.times(solver, residual[known])
        return Noise(centre, covariances[0], covariances[1], mix[known], own_part[known])

    def _predicted(self, mix: Tensor, shares: tuple[Tensor, Tensor]) -> tuple[ClassMeans, Tensor]:
        """From rows of both sides, each counting for a class by its probability of being it."""
        source, target = self.samples
        pooled = len(target) * mix + source.rows.label_counts()
        sides = [(s, s.marginal(mix), s.marginal(pooled)) for s in self.samples]

        def total(term: Callable[[Likelihood, Tensor, Tensor], Tensor]) -> Tensor:
            return term(*sides[0]) + term(*sides[1])

        def second_moment(share: Tensor) -> Tensor:
            return total(lambda s, own, both: s.gram((s.marginal(share) / both).sqrt() / own))

        # p(x|y) is L[x, y] / marginal(pooled), over its sum.
        sizes = total(lambda s, _, both: s.column_sums(1 / both)).clamp(min=1e-100)
        first = total(lambda s, own, both: s.gram(own.rsqrt() * both.rsqrt()))
        second = [second_moment(share / sizes) for share in shares]
        found = _class_means(squares.scaled(mix, first, 1 / sizes), second, mix, shares)
        third = total(lambda s, own, both: s.cubes(1 / (own**2 * both))) * mix**2 / sizes
        own = shares[0] * (third - squares.diagonal(found.matrix) ** 2)
        return found, (own / (squares.diagonal(found.validation) + 1e-300)).clamp(0, 1)

    def _measured(self, mix: Tensor, shares: tuple[Tensor, Tensor]) -> ClassMeans:
        source, sizes = self.source, self.counts.clamp(min=1)
        own, labels = source.marginal(mix).double(), source.rows.labels
        matrix = squares.scaled(mix, source.sums_by_label(1 / own), 1 / sizes)
        second = [source.gram((share / sizes)[labels].sqrt() / own) for share in shares]
        return _class_means(matrix, second, mix, shares)


def _class_means(
    matrix: Tensor, second: list[Tensor], mix: Tensor, shares: tuple[Tensor, Tensor]
) -> ClassMeans:
    validation, target = (
        squares.scaled(mix, moment, mix) - squares.sandwich(matrix, share)
        for moment, share in zip(second, shares, strict=True)
    )
    return ClassMeans(matrix, validation, target)


def _capped(fitted: Tensor, measured: Tensor, recalls: Tensor) -> Tensor:
    """A fit's covariance, held to that of the measurement that it replaces.

    Laplace's approximation overstates it many times where the classes are all but separable. With
    a weak classifier it is the measurement's that is unsure, so the cap holds as far as `recalls`
    are above chance.
    """
    ratio = squares.diagonal(measured).sum() / (squares.diagonal(fitted).sum() + 1e-300)
    strength = (recalls.sum() - 1) / max(len(recalls) - 1, 1)
    return fitted * ratio.clamp(1e-6, 1) ** strength.clamp(0, 1)


def _unseen(solver: Tensor) -> Tensor:
    """A huge variance along directions that the equations do not see, and else about 0."""
    blind = 30 * squares.times(RIDGE * solver, RIDGE * solver)
    if blind.ndim == 2:
        blind = blind - blind.mean(0)
    return squares.sandwich(blind, torch.ones_like(squares.diagonal(blind)))
