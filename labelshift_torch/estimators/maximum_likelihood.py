"""Estimators that calibrate the classifier and use the likelihood of every target row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ..calibration.fit import KINDS, FittedCalibration, fit_parameters
from ..core import squares
from ..core.inputs import check_choice
from ..core.rows import TOP_SCORES
from ..solvers.mixture import Mixture
from .base import Evidence, Fit, Noise
from .confusion import BBSE
from .posterior_equations import PosteriorEquations
from .shrinkage import posterior_mix

BLIND = 1.0  # a variance at which a measurement of a share, which lies in [0, 1], says nothing


def _calibrated(evidence: Evidence, kind: str) -> tuple[FittedCalibration, Mixture]:
    source, target = evidence.source, evidence.target
    assert source is not None and target is not None
    calibration = fit_parameters(
        source,
        kind,
        evidence.source_prior,
        evidence.applied_weights,
        evidence.kept_design_effects[0],
    )
    labelled = torch.zeros_like(evidence.counts)
    if evidence.target_counts is not None:
        # If only a sample of the unlabelled rows was kept, labelled rows count for as much less.
        unlabelled = evidence.num_target - float(evidence.target_counts.sum())
        kept = len(target) / unlabelled if unlabelled else 1.0
        labelled = evidence.widen(evidence.target_counts[evidence.known] * kept)
    return calibration, Mixture(calibration.likelihood(target), labelled)


def _check_top_scores(top_scores: int | None) -> None:
    if top_scores is not None and not (isinstance(top_scores, int) and top_scores >= 1):
        raise ValueError(f"top_scores must be a positive whole number or None; got {top_scores!r}")


@dataclass(frozen=True)
class MLLS:
    """max Σ_i log Σ_y q(y) p(x_i|y) over the simplex (Saerens et al. 2002; Alexandari et al. 2020).

    p(x|y) comes from a calibration that is fitted on the validation rows. Pass it as `method=`.

    Args:
        calibration: "none", "temperature", "bcts" (a temperature and class biases), "vector" (a
            temperature and a bias for each class) or "shrunk" (that of `Auto`).
        top_scores: past 256 classes, the scores that each row keeps; None keeps all K.

    Raises:
        ValueError: a setting is none of these, or "vector" meets rows that keep only top scores.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, [0, 1] * 50, val + val[:1] * 100, method=ls.MLLS("temperature"))
    >>> found.target_prior.round(decimals=2)
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """

    calibration: str = "bcts"
    top_scores: int | None = TOP_SCORES

    name: ClassVar[str] = "mlls"
    needs: ClassVar[str] = "scores"
    max_classes: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        check_choice(self.calibration, "calibration", KINDS)
        _check_top_scores(self.top_scores)

    def fit(self, evidence: Evidence) -> Fit:
        calibration, mixture = _calibrated(evidence, self.calibration)
        equations = PosteriorEquations(evidence, calibration, mixture)
        mix, converged = mixture.maximise(evidence.widen(evidence.known_prior))
        prior = mix[evidence.known]
        return Fit(
            prior,
            converged and calibration.converged,
            partial(equations.noise, prior, False),
        )


@dataclass(frozen=True)
class Auto:
    """min over q of the expected total variation from the target rows' mix: the default method.

    It is `MLLS` with both the calibration and the shift shrunk by their evidence. A class that
    clearly moved is not shrunk, and neither are the intervals. Pass it as `method=`.

    Args:
        top_scores: past 256 classes, the scores that each row keeps; None keeps all K.

    Raises:
        ValueError: `top_scores` is not a positive whole number or None.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, [0, 1] * 50, val + val[:1] * 100, method=ls.Auto(top_scores=None))
    >>> found.target_prior.round(decimals=2)
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """

    top_scores: int | None = TOP_SCORES

    name: ClassVar[str] = "auto"
    needs: ClassVar[str] = "scores"
    max_classes: ClassVar[int | None] = None

    def __post_init__(self) -> None:
        _check_top_scores(self.top_scores)

    def fit(self, evidence: Evidence) -> Fit:
        calibration, mixture = _calibrated(evidence, "shrunk")
        equations = PosteriorEquations(evidence, calibration, mixture)
        start = _interior_start(evidence, mixture)
        measured = equations.noise(start, lean_on_calibration=True)
        # Intervals must hold for each class, also one for which either prior is wrong.
        noise: Noise | Callable[[], Noise] = partial(equations.noise, start, False)
        if evidence.soft is not None and squares.diagonal(measured.covariance).mean() > BLIND:
            # A class may show in scores other than its own, which the calibration then flattens.
            measured = noise = BBSE().fit(evidence).computed_noise()
        posterior = posterior_mix(measured, evidence)
        converged = calibration.converged and posterior.converged
        return Fit(posterior.rows_mix, converged, noise, posterior=posterior)


def _interior_start(evidence: Evidence, mixture: Mixture) -> Tensor:
    """Near the likeliest mix, but held off the boundary by half a row for each class."""
    padding = evidence.widen(torch.full_like(evidence.known_prior, 0.5))
    padded = Mixture(mixture.likelihood, mixture.counts + padding)
    return padded.approach(evidence.widen(evidence.known_prior), 20, 1e-4)[0][evidence.known]
