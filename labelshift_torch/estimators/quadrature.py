"""Beta priors on shares that are seen with normal noise, integrated on a grid."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..core import squares
from .base import Noise

POINTS, EXTENT = 32, 5.0  # within 2% of adaptive quadrature for shapes from 0.1 to 300
LEVELS = 25  # of quantiles
CHUNK = 1024  # classes that are integrated at once


class Measurement(NamedTuple):
    """Each class's share [k], seen with noise that depends on the true share."""

    mean: Tensor
    variance: Tensor
    fixed: Tensor
    own: Tensor
    others: Tensor
    at: Tensor  # the share at which `variance` holds

    @classmethod
    def of(cls, noise: Noise, mean: Tensor, variance: Tensor) -> "Measurement":
        """With the variance split into parts as that of `noise` is."""
        # A vaguer measurement says no more than this, and would cost `_peak` its precision.
        mean, variance = mean * (100 / variance).clamp(max=1), variance.clamp(max=100)
        if noise.at is None or noise.own_part is None:
            return cls(mean, variance, variance, *mean.new_zeros(3, len(mean)))
        validation, target = map(squares.diagonal, (noise.from_validation, noise.from_target))
        varying = variance * (validation / (validation + target + 1e-300)).clamp(0, 0.99)
        sizes = torch.stack([noise.at, 1 - noise.at]).square()
        parts = varying * torch.stack([noise.own_part, 1 - noise.own_part])
        # Noise that is as large as the share is a failure to measure it, whatever the share is.
        parts = parts.minimum(sizes / 2)
        own, others = parts / sizes
        return cls(mean, variance, variance - parts.sum(0), own, others, noise.at)

    def variance_at(self, shares: Tensor) -> Tensor:
        """For true shares [k, n]. A class's validation rows matter as far as it is present.

        Their error is a factor. Past `at` its variance grows only linearly, which is near a
        log-normal's tail: a normal factor could be 0, and so explain away any fall of a class.
        """
        at = self.at[:, None]
        variance = torch.addcmul(
            self.fixed[:, None], shares.minimum(at).mul_(shares), self.own[:, None]
        )
        return variance.addcmul_((1 - shares.maximum(at)).mul_(1 - shares), self.others[:, None])


class BetaMixture(NamedTuple):
    """J beta priors for each class's share of the population that `rows` rows are drawn from."""

    mean: Tensor  # [k, J]
    strength: Tensor  # [k, J]: α + β
    rows: float

    def moments(self, measured: Measurement) -> Tensor:
        """Under each prior, the log evidence, and the mean and variance of the rows' share."""
        found = []
        for _, points, logs in self._grids(measured):
            peak = logs.amax(2, keepdim=True)
            masses = logs.sub_(peak).clamp_(min=-300).exp_()
            total = masses.sum(2)
            mean = torch.linalg.vecdot(masses, points) / total
            variance = torch.linalg.vecdot(masses, points.sub_(mean[..., None]).square_()) / total
            found.append(torch.stack([total.log() + peak[..., 0], mean, variance]))
        return torch.cat(found, 1)

    def quantiles(self, measured: Measurement, weights: Tensor) -> Tensor:
        """[2, k, LEVELS] of the rows' share and the population's, mixing priors by `weights`."""
        found, reliance = [], self.rows / (self.strength + self.rows)
        for part, points, logs in self._grids(measured):
            masses = logs.softmax(2).mul_(weights[part, :, None]).flatten(1)
            population = self.mean[part, :, None].lerp(points, reliance[part, :, None])
            both = torch.stack([points, population]).flatten(2)
            found.append(_quantiles(both, masses.expand(2, -1, -1)))
        return torch.cat(found, 1)

    def _grids(self, measured: Measurement) -> Iterator[tuple[slice, Tensor, Tensor]]:
        strength = 1 / (1 / self.strength + 1 / self.rows)  # the rows' own chance widens the prior
        alpha, beta = strength * self.mean, strength * (1 - self.mean)
        for start in range(0, len(alpha), CHUNK):
            part = slice(start, start + CHUNK)
            yield part, *_grid(alpha[part], beta[part], Measurement(*(m[part] for m in measured)))


def _grid(alpha: Tensor, beta: Tensor, measured: Measurement) -> tuple[Tensor, Tensor]:
    """For shapes [k, J]: points x [k, J, G], and the log mass of Beta(x; α, β) N(mean; x) at each.

    In logit x the product has one peak and long tails, which a sinh-spaced grid covers.
    """
    mean, variance, total = measured.mean[:, None], measured.variance[:, None], alpha + beta
    peak = _peak(alpha, total, mean, variance)
    rest = 1 - peak
    hessian = alpha * rest.square() + peak.square() * (beta + rest.square() / variance)
    width = hessian.rsqrt().clamp(max=1)
    grid = torch.linspace(-EXTENT, EXTENT, POINTS, dtype=peak.dtype, device=peak.device)
    logits = torch.addcmul(peak.logit()[..., None], width[..., None], grid.sinh())
    logs = logsigmoid(logits)
    points = logs.exp()
    logs.mul_(total[..., None]).addcmul_(logits, beta[..., None], value=-1)
    noise = measured.variance_at(points.flatten(1)).view_as(points)
    logs.sub_((points - mean[..., None]).square_().div_(noise).add_(noise.log_()), alpha=0.5)
    constant = width.log() + total.lgamma() - alpha.lgamma() - beta.lgamma()
    spacing = grid.cosh() * (2 * EXTENT / (POINTS - 1) / math.sqrt(2 * math.pi))
    return points, logs.add_(constant[..., None]).add_(spacing.log())


def _peak(alpha: Tensor, total: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Where the gradient vanishes: the middle root of x³ − 3bx² + cx + d, by Viète's formula."""
    b, c, d = (1 + mean) / 3, mean - variance * total, variance * alpha
    radius = (b.square() - c / 3).sqrt()
    cosine = (b * (2 * b.square() - c) - d) / (2 * radius**3)
    root = b + 2 * radius * ((cosine.clamp(-1, 1).acos() - 2 * math.pi) / 3).cos()
    return root.clamp(1e-12, 1 - 1e-12)


def _quantiles(points: Tensor, masses: Tensor) -> Tensor:
    """[..., LEVELS] evenly spaced quantiles of `points` [..., n], whose `masses` sum to 1."""
    points, order = points.sort()
    masses = masses.gather(-1, order)
    below = masses.cumsum(-1) - masses / 2
    levels = torch.linspace(0.02, 0.98, LEVELS, dtype=points.dtype, device=points.device)
    levels = levels.repeat(*points.shape[:-1], 1)
    after = torch.searchsorted(below, levels).clamp(1, points.shape[-1] - 1)
    start, end = below.gather(-1, after - 1), below.gather(-1, after)
    part = ((levels - start) / (end - start + 1e-300)).clamp(0, 1)
    return points.gather(-1, after - 1).lerp(points.gather(-1, after), part)
