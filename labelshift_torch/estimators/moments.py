"""The moment equations Cβ = μ that the confusion-matrix methods share, and their noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.sums import Sums, pooled_covariance
from .base import COVARIANCE_CLASSES, Evidence, Noise


@dataclass(frozen=True)
class Moments:
    """Mean probability vectors of each known source class, and of the target."""

    evidence: Evidence
    sums: Sums
    class_means: Tensor  # [k, K]
    target_mean: Tensor  # [K]

    @classmethod
    def of(cls, evidence: Evidence, sums: Sums | None) -> "Moments":
        assert sums is not None
        class_means = sums.first[evidence.known].div_(evidence.counts[evidence.known, None])
        return cls(evidence, sums, class_means, sums.target / evidence.num_target)

    @property
    def joint(self) -> Tensor:
        """C [K, k] under the source mix."""
        return (self.class_means * self.evidence.known_prior[:, None]).mT

    def class_variances(self) -> Tensor:
        """Var(p_i | y) [k, K]. A class with few rows borrows from the rest: one row has no spread."""
        known = self.evidence.known
        counts = self.evidence.counts[known, None]
        scatter = (self.sums.second[known] - counts * self.class_means**2).clamp_(min=0)
        # A score with mean m varies by at most m (1 − m); classes share the fraction reached.
        smoothed = (counts * self.class_means + 1 / self.class_means.shape[1]) / (counts + 1)
        most = smoothed * (1 - smoothed)
        reached = (scatter.sum() + 1e-3) / (((counts - 1) * most).sum() + 1e-3)
        return (scatter + reached.clamp(max=1) * most) / counts

    def noise(self, prior: Tensor) -> Noise:
        """The delta method around the estimate `prior` [k]."""
        known, rows = self.evidence.known, self.evidence.num_target
        counts = self.evidence.counts[known]
        mix = (rows * prior + 0.5) / (rows + 0.5 * len(prior))
        shares = torch.stack([mix**2 / counts, mix / rows])
        residual = self.target_mean - prior @ self.class_means
        variances = self.class_variances()
        if len(known) > COVARIANCE_CLASSES:
            own = self.class_means.gather(1, known[:, None])[:, 0].clamp(min=1e-6)
            validation, target = (shares @ variances)[:, known] / own**2
            return Noise(prior + residual[known] / own, validation, target + mix * (1 - mix) / rows)
        return linear_noise(
            self.class_means, residual, pooled_covariance(variances, shares), prior, mix, rows
        )


def linear_noise(
    class_means: Tensor, residual: Tensor, errors: Tensor, prior: Tensor, mix: Tensor, rows: int
) -> Noise:
    """Noise of the least-squares q in class_meansᵀ q = target mean, with Σq = 1.

    `errors` [2, F, F] are the covariances that validation and target rows add to the equations.
    """
    classes = len(prior)
    centred = class_means - class_means.mean(0)
    gram = centred @ centred.mT
    ridge = 1e-10 * class_means.square().sum() / classes + 1e-100
    identity = torch.eye(classes, dtype=gram.dtype, device=gram.device)
    plane = identity - 1 / classes
    inverse = torch.linalg.solve(gram + ridge * identity + gram.trace() / classes**2, plane)
    solver = inverse @ centred
    validation, target = solver @ errors @ solver.mT
    unseen = ridge * inverse  # about 1 along directions that the equations do not see, else 0
    sampling = (torch.diag(mix) - torch.outer(mix, mix)) / rows
    return Noise(prior + solver @ residual, validation + unseen @ unseen.mT, target + sampling)
