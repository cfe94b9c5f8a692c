"""A fitted map from a classifier's log-probabilities to class log-likelihoods."""

import math

from torch import Tensor, nn

from ..core.inputs import IMPOSSIBLE
from ..core.numerics import row_softmax
from ..core.storage import State


def bent(log_probs: Tensor) -> Tensor:
    """−log(1 − z): like z near the top of a row, but far less moved by its remote tail."""
    return log_probs.neg().log1p_().neg_()


class Calibration(nn.Module):
    """log p(x|y) = scale·z + bend·bent(z) + bent(z) @ mixing + bias, up to a constant of the row.

    z are the log-probabilities after multiplying the scores by `sharpness`. `scale` is a number or
    [K], `bias` is [K], and `mixing` is [K, K]. `sharpness` and `mixing` are empty when not used.
    Exact zeros take the value `zero`, and nothing goes under `floor`.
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
        """log p(x|y) [n, K] from finite log-probabilities [n, K]. A row of NaN stays one."""
        dtype = log_probs.dtype
        is_zero = (IMPOSSIBLE + 1 - log_probs).clamp(0, 1)  # quicker than `where`, and keeps NaN
        scores = log_probs.lerp(self.zero.to(dtype), is_zero).maximum(self.floor.to(dtype))
        if self.sharpness.numel():
            scores = row_softmax(scores * self.sharpness.to(dtype), log=True).to(dtype)
        shape = bent(scores)
        logs = (scores * self.scale.to(dtype)).addcmul_(shape, self.bend.to(dtype))
        if self.mixing.numel():  # few classes, whose rows are laid out column by column
            logs = logs.add_((self.mixing.to(dtype).mT @ shape.mT).mT)
        return logs.add_(self.bias.to(dtype))
