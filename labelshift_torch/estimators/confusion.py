"""Estimators that need only the confusion matrix C and the target's mean prediction μ."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from ..core.least_squares import match_moments
from .base import MATRIX_CLASSES, Evidence, Fit
from .moments import Moments


def _as_fit(moments: Moments, weights: Tensor, converged: bool) -> Fit:
    prior = weights * moments.evidence.known_prior
    prior = prior / prior.sum()
    return Fit(prior, converged, partial(moments.noise, prior))


@dataclass(frozen=True)
class BBSE:
    """min ‖μ − Cβ‖² over β ≥ 0, Σβp = 1 (Lipton, Wang and Smola 2018), from softmax vectors."""

    name: ClassVar[str] = "bbse"
    needs: ClassVar[str] = "soft"
    max_classes: ClassVar[int | None] = MATRIX_CLASSES

    def fit(self, evidence: Evidence) -> Fit:
        moments = Moments.of(evidence, getattr(evidence, self.needs))
        weights, converged = match_moments(
            moments.joint[None], moments.target_mean[None], evidence.known_prior[None]
        )
        return _as_fit(moments, weights[0], bool(converged))


@dataclass(frozen=True)
class HardBBSE(BBSE):
    """`BBSE` from counts of the predicted classes."""

    name: ClassVar[str] = "bbse-hard"
    needs: ClassVar[str] = "hard"
