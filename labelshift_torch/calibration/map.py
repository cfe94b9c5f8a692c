"""A fitted map from a classifier's log-probabilities to class log-likelihoods."""

import math

from torch import Tensor, nn

from ..core.inputs import IMPOSSIBLE
from ..core.storage import State


def bent(log_probs: Tensor) -> Tensor:
    """−log(1 − z): like z near the top of a row, but far less moved by its remote tail."""
    return log_probs.neg().log1p_().neg_()


def floored(log_probs: Tensor, floor: Tensor, zero: Tensor) -> Tensor:
    """Exact zeros take the value `zero`, and nothing goes under `floor`."""
    return log_probs.where(log_probs > IMPOSSIBLE, zero).maximum(floor)


class Calibration(nn.Module):
    """log p(x|y) = scale·z + bend·bent(z) + bent(z) @ mixing + bias, up to a constant of the row.

    z are the log-probabilities after multiplying the scores by `sharpness`. `scale` is a number or
    [K], `bias` is [K], and `mixing` is [K, K]. `sharpness` and `mixing` are empty when not used.
    """

    sharpness: Tensor
    scale: Tensor
    bend: Tensor
    mixing: Tensor
    bias: Tensor
    floor: Tensor
    zero: Tensor

    def __init__(self, **parts: Tensor) -> None:
        super().__init__()
        for name in ("scale", "bend", "mixing", "bias", "floor", "zero"):
            self.register_buffer(name, parts[name])
        self.register_buffer("sharpness", parts.get("sharpness", self.bias.new_zeros(0)))

    @classmethod
    def identity(cls, model_prior: Tensor) -> "Calibration":
        """Takes the scores as they are, as posteriors under `model_prior`."""
        bias = -model_prior.where(model_prior > 0, 1 / len(model_prior)).log()
        return cls(
            scale=bias.new_ones(()),
            bend=bias.new_zeros(()),
            mixing=bias.new_zeros(0),
            bias=bias,
            floor=bias.new_full((), -math.inf),
            zero=bias.new_full((), IMPOSSIBLE),
        )

    @classmethod
    def from_state_dict(cls, state: State) -> "Calibration":
        return cls(**state)

    def log_likelihood(self, log_probs: Tensor) -> Tensor:
        """log p(x|y) [n, K] from finite log-probabilities [n, K]."""
        dtype = log_probs.dtype
        scores = floored(log_probs, self.floor.to(dtype), self.zero.to(dtype))
        if self.sharpness.numel():
            scores = (scores * self.sharpness.to(dtype)).log_softmax(1).to(dtype)
        shape = bent(scores)
        logs = scores * self.scale.to(dtype) + shape * self.bend.to(dtype) + self.bias.to(dtype)
        return logs + (shape @ self.mixing.to(dtype)).to(dtype) if self.mixing.numel() else logs
