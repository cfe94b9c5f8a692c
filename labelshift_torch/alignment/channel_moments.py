"""Fit a channel's map: match its mean and variance to what the source gives at the target's mix.

Batch-norm adaptation matches them to the source's own, and so takes a new mix for a change of the
inputs. Here each example's moments are regressed on its classes, which gives them for any mix. The
gaps that are left are shrunk by their sampling noise, so an unchanged layer is left alone.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.numerics import at_least_float32, result_dtype
from .channels import ChannelMap

RIDGE = 1.0  # examples at the overall mean that each class is given
WIDEST_LOG_SCALE = math.log(8)
CLEAR_GAP = 3.0  # standard errors, past which one channel has moved whatever the others did


def channel_moments(values: Tensor, dim: int, counted: Tensor | None) -> Tensor:
    """[n, 2, C]: each example's mean and mean square, over the tokens [n, T] that are `counted`."""
    table = at_least_float32(values).movedim(dim, 1)
    table = table.reshape(*table.shape[:2], -1)
    if counted is None:
        positions: Tensor | int = table.shape[2]
        mean = table.mean(2)
        centred = table - mean[..., None]
    else:
        positions = counted.sum(1, keepdim=True).clamp(min=1)
        mean = table.where(counted[:, None], 0).sum(2) / positions
        centred = (table - mean[..., None]).where(counted[:, None], 0)
    mean, variance = mean.to(result_dtype(mean.device)), centred.square_().sum(2) / positions
    return torch.stack([mean, variance + mean**2], 1)


class MomentSums(NamedTuple):
    """Over examples, of their moments m [2, C] and a row x [F] of regressors that begins with 1."""

    gram: Tensor  # [F, F] x xᵀ
    cross: Tensor  # [F, 2, C] x m
    square: Tensor  # [2, 2, C] m mᵀ

    @classmethod
    def of(cls, moments: Tensor, regressors: Tensor) -> "MomentSums":
        x = regressors.to(moments)
        square = (moments[:, :, None] * moments[:, None]).sum(0)
        return cls(x.mT @ x, torch.tensordot(x.mT, moments, 1), square)

    def cpu(self) -> "MomentSums":
        return MomentSums(*(part.cpu().double() for part in self))

    def plus(self, other: "MomentSums | None") -> "MomentSums":
        if other is None:
            return self
        return MomentSums(*(a + b for a, b in zip(self, other, strict=True)))


class Expected(NamedTuple):
    """What the source says of a channel at some mix. `mean` and `variance` are [C]."""

    mean: Tensor
    variance: Tensor
    noise: Tensor  # [2, C] one example's variance within a class, for the gaps of `fitted_map`
    leverage: Tensor  # one over the number of examples that `mean` is worth

    @classmethod
    def at(cls, source: MomentSums, regressors: Tensor) -> "Expected":
        gram, x = source.gram.clone(), regressors.to(source.gram)
        gram.diagonal()[1:] += RIDGE
        inverse = torch.linalg.inv(gram)
        slopes = torch.tensordot(inverse, source.cross, 1)
        mean, square = torch.tensordot(x, slopes, 1)
        variance = (square - mean**2).clamp(min=0)
        freedom = (gram[0, 0] - (inverse * source.gram).sum()).clamp(min=1)
        within = (source.square - (slopes[:, :, None] * source.cross[:, None]).sum(0)) / freedom
        of_variance = within[1, 1] - 4 * mean * within[0, 1] + 4 * mean**2 * within[0, 0]
        noise = torch.stack([within[0, 0] / variance, of_variance / (2 * variance) ** 2])
        return cls(mean, variance, noise, x @ inverse @ x)


def fitted_map(expected: Expected, moments: Tensor, examples: int, dim: int) -> ChannelMap:
    """From the mean `moments` [2, C] of target `examples`. A constant channel stays as it is."""
    expected = Expected(*(part.to(moments) for part in expected))
    mean, variance, spread = moments[0], moments[1] - moments[0] ** 2, expected.variance.sqrt()
    log_scale = (variance / expected.variance).log() / 2
    gaps = torch.stack([(mean - expected.mean) / spread, log_scale])
    varies = (expected.variance > 1e-10 * expected.mean**2) & (variance > 1e-10 * mean**2)
    noise = expected.noise * (expected.leverage + 1 / examples)
    gaps, noise = gaps.where(varies, 0), noise.where(varies, 0).clamp(min=1e-12)
    # The size of the change is the layer's, but no less than a channel's own clear gap.
    weights = varies / (noise + noise.median(1, keepdim=True).values)
    size = ((gaps**2 - noise) * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    size = size.nan_to_num(0).clamp(min=0).maximum(gaps**2 - CLEAR_GAP**2 * noise)
    offset, log_scale = gaps * size / (size + noise)
    scale = (-log_scale).clamp(-WIDEST_LOG_SCALE, WIDEST_LOG_SCALE).exp()
    return ChannelMap(scale.float(), (mean - offset * spread - mean * scale).float(), dim)
