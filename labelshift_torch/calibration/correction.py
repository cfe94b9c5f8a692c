"""Correct a classifier's outputs for a new class mix: q(y|x) ∝ p(y|x) q(y) / p(y)."""

import torch
from torch import Tensor, nn

from ..core.inputs import Array, as_prior, both_columns, log_probabilities, normalised_logs
from ..core.numerics import at_least_float32, plain_torch, result_dtype
from .map import Calibration


def class_weights(source_prior: Tensor, target_prior: Tensor) -> Tensor:
    """β = q / p, and 1 for a class that neither mix has."""
    return torch.where(source_prior > 0, target_prior / source_prior, 1)


def with_unseen_classes(mix: Tensor, source_prior: Tensor) -> Tensor:
    """A class that the source mix lacks keeps a weight of 1, under `Calibration.identity`."""
    return mix.where(source_prior > 0, 1 / len(mix))


@plain_torch()
def correct(
    logits: Array, source_prior: Array, target_prior: Array, *, inputs: str = "logits"
) -> Tensor:
    """Log-probabilities [n, K] for a target whose class mix is known.

    `logits` is [n, K], or [n] for two classes, from a calibrated model trained on the mix
    `source_prior` [K]. The mixes may be shares or counts.

    >>> correct([[0.0, 0.0]], [0.5, 0.5], [0.9, 0.1]).exp()
    tensor([[0.9000, 0.1000]], dtype=torch.float64)
    """
    log_probs = log_probabilities(logits, "logits", inputs)
    classes, device = log_probs.shape[1], log_probs.device
    source = as_prior(source_prior, "source_prior", classes, device)
    target = as_prior(target_prior, "target_prior", classes, device)
    unseen = ((source == 0) & (target > 0)).nonzero()[:, 0].tolist()
    if unseen:
        raise ValueError(
            f"classes {unseen} have a share in target_prior but none in source_prior. "
            "Reweighting cannot add a class that the model never saw."
        )
    shift = torch.where(target > 0, class_weights(source, target), 0).log()
    return (log_probs.to(result_dtype(device)) + shift).log_softmax(1)


class Corrector(nn.Module):
    """Maps scores [..., K] (or [n], [..., 1] for two classes) to the target's log-probabilities.

    It holds only buffers and has no data-dependent branch, so it exports and compiles.
    """

    log_prior: Tensor

    def __init__(self, calibration: Calibration, prior: Tensor, inputs: str = "logits") -> None:
        super().__init__()
        self.inputs = inputs
        self.calibration = calibration
        self.register_buffer("log_prior", prior.log())

    def forward(self, scores: Tensor) -> Tensor:
        scores = scores[:, None] if scores.ndim == 1 else scores
        table = both_columns(at_least_float32(scores.flatten(0, -2)), self.inputs)
        corrected = self.from_log_probabilities(normalised_logs(table, self.inputs))
        return corrected.unflatten(0, scores.shape[:-1])

    def from_log_probabilities(self, log_probs: Tensor) -> Tensor:
        likelihood = self.calibration.log_likelihood(log_probs)
        return (likelihood + self.log_prior.to(likelihood.dtype)).log_softmax(1)
