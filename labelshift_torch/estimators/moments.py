"""The moment equations Cβ = μ that the confusion-matrix methods share, and their noise."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core import squares
from ..core.sums import Sums, pooled_covariance
from .base import COVARIANCE_CLASSES, Evidence, Noise


@dataclass(frozen=True)
class Moments:
    """Mean probability vectors of each known source class, and of the target."""

    evidence: Evidence
    sums: Sums
    target_mean: Tensor  # [K]

    @classmethod
    def of(cls, evidence: Evidence, sums: Sums | None) -> "Moments":
        assert sums is not None
        return cls(evidence, sums, sums.target / evidence.num_target)

    def _scaled_means(self, scale: Tensor | float) -> Tensor:
        known = self.evidence.known
        scale = scale / self.evidence.counts[known]
        return self.sums.first.index_select(0, known).mul_(scale[:, None])

    @cached_property
    def class_means(self) -> Tensor:
        """[k, K]."""
        return self._scaled_means(1.0)

    @property
    def joint(self) -> Tensor:
        """C [K, k] under the source mix."""
        return self._scaled_means(self.evidence.known_prior).mT

    def class_variances(self) -> tuple[Tensor, Tensor]:
        """Var(p_i | y) [k, K], and the fraction that it reaches of the most that it could be.

        A small class borrows from the rest: one row has no spread.
        """
        known = self.evidence.known
        counts = self.evidence.counts[known, None]
        scatter = (self.sums.second[known] - counts * self.class_means**2).clamp_(min=0)
        # A score with mean m varies by at most m (1 − m); classes share the fraction reached.
        smoothed = (counts * self.class_means + 1 / self.class_means.shape[1]) / (counts + 1)
        most = smoothed * (1 - smoothed)
        reached = ((scatter.sum() + 1e-3) / (((counts - 1) * most).sum() + 1e-3)).clamp(max=1)
        return (scatter + reached * most) / counts, reached

    def noise(self, prior: Tensor) -> Noise:
        """The delta method around the estimate `prior` [k]."""
        evidence, known = self.evidence, self.evidence.known
        (variances, reached), shares = self.class_variances(), noise_shares(evidence, prior)
        whole = len(prior) <= COVARIANCE_CLASSES
        errors = pooled_covariance(variances, shares) if whole else shares @ variances
        # What looks like a rare class may be confusions that the others' few rows happen to lack.
        one_row = shares[0].sum() - shares[0]
        unseen = reached * one_row * prior.minimum(one_row)
        squares.diagonal(errors[0]).index_add_(0, known, unseen)
        own = shares[0] * variances.gather(1, known[:, None])[:, 0]
        return replace(
            linear_noise(self.class_means, self.target_mean, errors, prior),
            at=smoothed(prior, evidence.effective_target_rows),
            own_part=(own / (squares.diagonal(errors[0])[known] + 1e-300)).clamp(max=1),
        )


def smoothed(mix: Tensor, rows: float) -> Tensor:
    """A mix to take variances at: a share estimated as zero is not known to be zero."""
    return (rows * mix + 0.3) / (rows + 0.3 * len(mix))


def noise_shares(evidence: Evidence, prior: Tensor) -> Tensor:
    """How much of each class's covariance the validation and target means carry: [2, k]."""
    rows, counts = evidence.effective_target_rows, evidence.effective_counts[evidence.known]
    mix = smoothed(prior, rows)
    return torch.stack([mix**2 / counts, mix / rows])


def linear_noise(class_means: Tensor, target_mean: Tensor, errors: Tensor, prior: Tensor) -> Noise:
    """Noise of the least-squares q in q @ class_means = target_mean, with Σq = 1.

    `errors` [2, F, F] are the covariances that validation and target rows add to the equations.
    Given only their diagonals [2, F], each class is solved for as if the others were known.
    """
    classes, residual = len(prior), target_mean - prior @ class_means
    centred = class_means - class_means.mean(0)
    ridge = 1e-10 * class_means.square().sum() / classes + 1e-100
    if errors.ndim == 2:
        solver = centred.div_(centred.square().sum(1, keepdim=True) + ridge)
        return Noise(prior + solver @ residual, *(errors @ solver.square_().mT))
    gram = centred @ centred.mT
    identity = torch.eye(classes, dtype=gram.dtype, device=gram.device)
    system = gram + ridge * identity + gram.trace() / classes**2
    inverse = torch.linalg.solve(system, identity - 1 / classes)
    solver = inverse @ centred
    validation, target = solver @ errors @ solver.mT
    unseen = ridge * inverse  # about 1 along directions that the equations do not see, else 0
    return Noise(prior + solver @ residual, validation + unseen @ unseen.mT, target)
