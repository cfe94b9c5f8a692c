"""Correcting a module's outputs, while a framework predicts or as an exported model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..streaming.tracker import PriorTracker
from ..tracing.score_form import ScoreForm
from ..tracing.wrapping import EditedLogits
from .reweighter import Reweighter, as_given


class CorrectedModel(nn.Module):
    """`network` with its logits corrected for the target, in the shape that they had."""

    def __init__(self, network: nn.Module, corrector: nn.Module, form: ScoreForm, inputs: str):
        super().__init__()
        self.network, self.corrector, self.form, self.inputs = network, corrector, form, inputs

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        scores = self.form.scores(self.network(*args, **kwargs))
        return self.form.shaped_like(
            scores, self.corrector(self.form.rows_of_kind(scores, self.inputs))
        )


def corrector_on(reweighter: Reweighter, device: torch.device) -> nn.Module:
    return reweighter.corrector().to(device)


def corrected_logits(
    module: nn.Module,
    outlets: dict[str, ScoreForm],
    correct: Callable[[Tensor], Tensor | None],
    inputs: str,
) -> EditedLogits:
    """`correct` takes rows of `inputs` to log-probabilities, or returns None to leave them."""

    def edit(form: ScoreForm, scores: Tensor) -> Tensor | None:
        with torch.autocast(scores.device.type, enabled=False):
            log_probs = correct(form.rows_of_kind(scores, inputs))
        return None if log_probs is None else form.shaped_like(scores, log_probs)

    return EditedLogits(module, outlets, edit)


def new_tracker(reweighter: Reweighter, from_estimate: bool, device: torch.device) -> PriorTracker:
    """It starts at the estimate if that still has its rows, and else at the source's mix."""
    estimate, rows = reweighter.estimate, reweighter.validation_rows
    if (
        from_estimate
        and estimate is not None
        and estimate.evidence is not None
        and estimate.evidence.source is rows
    ):
        return PriorTracker.from_estimate(estimate).to(device)
    if rows is None:
        raise ValueError("Following a mix needs this model's validation outputs. Validate first.")
    scores, labels = as_given(rows, reweighter.inputs)
    return PriorTracker(scores, labels, reweighter.data_prior, inputs=reweighter.inputs).to(device)
