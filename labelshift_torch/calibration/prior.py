"""The normal prior on a calibration's parameters, and how the data tightens or loosens it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import squares
from .family import Family
from .map import Calibration

# Standard deviations, chosen on scripts/benchmark_accuracy.py.
# The classic maps get priors that only keep separable data finite.
CLASSIC = {"scale": 100.0, "bias": 1e3, "own": 10.0}
SHRUNK = {"scale": 10.0, "bias": 2.0, "own": 0.3}
# Where the biases' and the mixing's spreads are expected; each may well be e times more or less.
TYPICAL_SPREADS = (0.1, 0.3)
TREND_SPREAD = 0.5
# Scores may be likelihood ratios, or come from resampled training. Their offset is multiplied by
# the scale, so a narrower prior (3 was tried) keeps a nearly perfect classifier's map too flat.
MIX_TREND = 10.0
TAIL = 1.0  # past e times the typical spread, its prior falls only as a power
SETTLED = 0.2  # the relative change of a precision at which its updates stop


@dataclass(frozen=True)
class Prior:
    """parameters ~ N(origin + trends γ, 1 / precision), with γ ~ N(0, TREND_SPREAD² I).

    The origin says that the scores are right as they are. The trends let all biases follow the log
    of the training mix, or of weights that the model was trained with, which it holds only in part.
    """

    origin: Tensor  # [P]
    precision: Tensor  # [P]
    trends: Tensor  # [P, G]
    groups: list[slice]  # parameters whose common spread is learned
    mean: Tensor  # [P], at the fitted γ
    as_given: Tensor  # [1 or 2, P] take the scores as they are, holding none or all of the weights

    @classmethod
    def of(cls, family: Family, model_prior: Tensor, applied_weights: Tensor | None) -> "Prior":
        biases, own = family.biases, slice(family.biases.stop, family.size)
        spreads = SHRUNK if family.kind == "shrunk" else CLASSIC
        origin, spread = model_prior.new_zeros(family.size), model_prior.new_ones(family.size)
        origin[0], origin[biases] = 1, Calibration.identity(model_prior).bias
        as_given = origin[None].clone()
        as_given[0, 0] = 1 / family.sharpness
        spread[0], spread[biases], spread[own] = spreads["scale"], spreads["bias"], spreads["own"]
        if family.kind == "temperature":
            spread[biases] = 1e-6
        if family.kind != "shrunk":
            return cls(origin, spread**-2, origin.new_zeros(family.size, 0), [], origin, as_given)
        trends = origin.new_zeros(family.size, 2)
        trends[biases, 0] = origin[biases] * MIX_TREND / TREND_SPREAD
        if applied_weights is not None:
            trends[biases, 1] = (applied_weights * len(model_prior)).clamp(min=1e-3).log()
            origin = origin - trends[:, 1] / 2
            as_given = torch.cat([as_given, as_given - trends[:, 1]])
        trends[biases] -= trends[biases].mean(0)
        groups = [biases, own][: 1 + bool(family.whitening)]
        return cls(origin, spread**-2, trends, groups, origin, as_given)

    def fixed(self, size: int) -> "Prior":
        """For the first `size` parameters, and learning nothing."""
        return replace(self, mean=self.mean[:size], precision=self.precision[:size], groups=[])

    def pinned(self, values: Tensor, free: int) -> "Prior":
        """With all but the first `free` parameters held at `values`."""
        origin = torch.cat([self.origin[:free], values[free:]])
        precision = torch.cat([self.precision[:free], torch.full_like(values[free:], 1e12)])
        return replace(self, origin=origin, mean=origin, precision=precision, groups=[])

    def penalty(self, parameters: Tensor) -> Tensor:
        return self.precision @ (parameters - self.mean).square() / 2

    def _posterior(self, hessian: Tensor) -> tuple[slice, Tensor, Tensor, Tensor]:
        """The parameters that `hessian` covers; their covariance given γ; their response to γ;
        and γ's covariance."""
        part = slice(len(self.origin) - len(hessian), None)
        precision, trends = self.precision[part], self.trends[part]
        covariance = squares.inverse(squares.plus_diagonal(hessian, precision))
        pulled = precision[:, None] * trends
        response = squares.times(covariance, pulled)
        certainty = squares.plus_diagonal(pulled.mT @ (trends - response), TREND_SPREAD**-2)
        return part, covariance, response, squares.inverse(certainty)

    def covariance(self, hessian: Tensor) -> Tensor:
        """The Laplace covariance of the last parameters, given the data's `hessian` for them."""
        _, covariance, response, trend_covariance = self._posterior(hessian)
        if covariance.ndim == 1:
            return covariance + (response @ trend_covariance * response).sum(1)
        return covariance + response @ trend_covariance @ response.mT

    def degrees_of_freedom(self, hessian: Tensor) -> Tensor:
        """How many parameters the data determines, given its `hessian` for the last of them."""
        return (self.covariance(hessian) * hessian).sum() + len(self.origin) - len(hessian)

    def learned(self, parameters: Tensor, uphill: Tensor, hessian: Tensor) -> "Prior":
        """Raise the Laplace evidence by MacKay's (1992) updates, under a log-normal hyperprior."""
        prior = self
        for _ in range(4):
            part, covariance, response, trend_covariance = prior._posterior(hessian)
            data = uphill[part] + squares.times(hessian, (parameters - self.origin)[part])
            coefficients = trend_covariance @ (data @ response)
            apart = response - self.trends[part]
            residual = squares.times(covariance, data) + apart @ coefficients
            variance = squares.diagonal(covariance) + (apart @ trend_covariance * apart).sum(1)
            precision = prior.precision.clone()
            for group, typical in zip(self.groups, TYPICAL_SPREADS, strict=False):
                inner = slice(group.start - part.start, group.stop - part.start)
                current = precision[group.start]
                pull = ((current * typical**2).log() / 2).clamp(min=-TAIL)
                seen = current * residual[inner].square().sum() + pull.relu() + 0.5
                determined = (1 - current * variance[inner]).sum() + (-pull).relu() + 0.5
                precision[group] = current * determined / seen
            change = (precision / prior.precision).log().abs().max()
            prior = replace(
                self, precision=precision, mean=self.origin + self.trends @ coefficients
            )
            if change < SETTLED:
                break
        return prior
