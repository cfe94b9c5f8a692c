"""Maps from a classifier's log-probabilities to class likelihoods, fitted on labelled rows."""

import torch
from torch import Tensor, nn

from .inputs import IMPOSSIBLE, check_choice
from .numerics import plain_torch
from .rows import Rows
from .storage import State

KINDS = ("none", "temperature", "bcts", "vector", "shrunk")


class Calibration(nn.Module):
    scale: Tensor
    bias: Tensor
    floor: Tensor

    def __init__(self, scale: Tensor, bias: Tensor, floor: Tensor) -> None:
        super().__init__()
        for name, value in (("scale", scale), ("bias", bias), ("floor", floor)):
            self.register_buffer(name, value)

    @classmethod
    def identity(cls, model_prior: Tensor) -> "Calibration":
        """Takes the scores as they are, as posteriors under `model_prior`."""
        bias = -model_prior.where(model_prior > 0, 1 / len(model_prior)).log()
        return cls(bias.new_ones(()), bias, bias.new_full((), IMPOSSIBLE))

    @classmethod
    def from_state_dict(cls, state: State) -> "Calibration":
        return cls(**state)

    def log_likelihood(self, log_probs: Tensor) -> Tensor:
        """log p(x|y) [n, K], up to a constant for each row."""
        scale, bias, floor = (x.to(log_probs.dtype) for x in (self.scale, self.bias, self.floor))
        return log_probs.where(log_probs > IMPOSSIBLE, floor) * scale + bias


@plain_torch()
def fit_calibration(
    log_probs: Tensor, labels: Tensor, kind: str = "bcts", train_prior: Tensor | None = None
) -> Calibration:
    return fit_rows(Rows.of(log_probs, None, labels), kind, train_prior)


def fit_rows(rows: Rows, kind: str, train_prior: Tensor | None) -> Calibration:
    check_choice(kind, "calibration", KINDS)
    assert rows.labels is not None
    z = rows.dense().double()
    k = z.shape[1]
    counts = z.new_zeros(k).index_add_(0, rows.labels, z.new_ones(len(z)))
    found = Calibration.identity(counts / len(z) if train_prior is None else train_prior)
    if kind == "none":
        return found
    floor = z.where(z > IMPOSSIBLE, 0).min().clamp(max=-16)
    z = z.where(z > IMPOSSIBLE, floor)
    scale, bias = z.new_ones((), requires_grad=True), z.new_zeros(k, requires_grad=True)
    optimiser = torch.optim.LBFGS([scale, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = z * scale + found.bias + counts.log() + bias * (kind != "temperature")
        total = nn.functional.cross_entropy(logits, rows.labels, reduction="sum")
        total = (total + 0.5 * bias.square().sum() + 0.05 * (scale - 1) ** 2) / len(z)
        total.backward()
        return total

    optimiser.step(loss)
    return Calibration(scale.detach(), found.bias + bias.detach(), floor)
