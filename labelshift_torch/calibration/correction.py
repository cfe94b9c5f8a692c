"""Correct a classifier's outputs for a new class mix: q(y|x) ∝ p(y|x) q(y) / p(y)."""

import copy

import torch
from torch import Tensor, nn

from ..core.classes import Classes, ClassNames
from ..core.inputs import (
    Array,
    as_prior,
    as_shaped,
    check_scores,
    logs_of,
    score_width,
)
from ..core.numerics import plain_torch, result_dtype, row_softmax
from .map import Calibration


def class_weights(source_prior: Tensor, target_prior: Tensor) -> Tensor:
    """β = q / p, and 1 for a class that neither mix has."""
    return torch.where(source_prior > 0, target_prior / source_prior, 1)


@plain_torch()
def correct(
    logits: Array,
    source_prior: Array,
    target_prior: Array,
    *,
    inputs: str = "logits",
    class_names: ClassNames | None = None,
) -> Tensor:
    """Log-probabilities for a target whose class mix is known.

    Args:
        logits: [n, K], [n, ..., K], or [n] for two classes, from a calibrated model.
        source_prior: [K] the mix that it was trained on, as shares or counts.
        target_prior: [K] the target's mix. Dicts and Series are matched to the classes by name.
        inputs: "logits" or "probabilities".
        class_names: [K] the classes' names in order; by default a data frame's columns.

    Returns:
        [n, K] or [n, ..., K], on the device of `logits`.

    Raises:
        ValueError: a row is bad, names do not match, or only the target has some class.

    >>> correct([[0.0, 0.0]], [0.5, 0.5], [0.9, 0.1]).exp()
    tensor([[0.9000, 0.1000]], dtype=torch.float64)
    """
    classes = (
        Classes(score_width(logits, "logits")).named(class_names).with_columns(logits, "logits")
    )
    scores = as_shaped(logits, "logits", classes)
    table, device = scores.flatten(0, -2), scores.device
    check_scores(table, "logits", inputs)
    source = as_prior(source_prior, "source_prior", classes, device)
    target = as_prior(target_prior, "target_prior", classes, device)
    unseen = ((source == 0) & (target > 0)).nonzero()[:, 0].tolist()
    if unseen:
        raise ValueError(
            f"classes {unseen} have a share in target_prior but none in source_prior. "
            "Reweighting cannot add a class that the model never saw."
        )
    shift = torch.where(target > 0, class_weights(source, target), 0).log()
    joint = logs_of(table, inputs).to(result_dtype(device)) + shift
    return row_softmax(joint, log=True).contiguous().unflatten(0, scores.shape[:-1])


class Corrector(nn.Module):
    """Maps scores [..., K] (or [n], [..., 1] for two classes) to the target's log-probabilities.

    It holds only buffers and has no data-dependent branch, so it exports and compiles.
    `alignment` maps the calibrated log-likelihoods [n, K], where the inputs have changed too.
    """

    log_prior: Tensor

    def __init__(
        self,
        calibration: Calibration,
        mix: Tensor,
        source_prior: Tensor,
        inputs: str = "logits",
        alignment: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.calibration, self.alignment = calibration, alignment
        # A class that the source mix lacks keeps a weight of 1, under `Calibration.identity`.
        self.register_buffer("log_prior", mix.where(source_prior > 0, 1 / len(mix)).log())

    def portable(self) -> "Corrector":
        """A copy whose buffers are float32, contiguous and share no memory."""
        own = copy.deepcopy(self).float()
        for module in own.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.clone(memory_format=torch.contiguous_format))
        return own

    def forward(self, scores: Tensor) -> Tensor:
        scores = scores[:, None] if scores.ndim == 1 else scores
        corrected = self.from_log_probabilities(logs_of(scores.flatten(0, -2), self.inputs))
        return corrected.contiguous().unflatten(0, scores.shape[:-1])

    def from_log_probabilities(self, log_probs: Tensor) -> Tensor:
        likelihood = self.calibration.log_likelihood(log_probs)
        if self.alignment is not None:
            likelihood = self.alignment(likelihood)
        return row_softmax(likelihood.add_(self.log_prior.to(likelihood)), log=True)
