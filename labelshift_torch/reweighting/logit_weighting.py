"""Weighting logits that a plain loop hands over together with their labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..tracing.score_form import ScoreForm, possible_forms
from .gradients import WithScaledGradient
from .losses import SHORT_BATCH, adjustment, row_weights


class LogitWeighting:
    """For one β. What follows from a batch's shapes is kept while they stay the same."""

    def __init__(self, weights: Tensor, inputs: str, adjust_logits: bool) -> None:
        self.weights, self._inputs, self._adjust_logits = weights, inputs, adjust_logits
        self._layout: Any = None

    def seen(self, logits: Tensor, labels: Tensor) -> tuple[Any, int | None]:
        """The labels as `TrainMix.add` takes them. Call it first for each batch."""
        if (layout := (logits.shape, logits.dtype, logits.device, labels.shape)) != self._layout:
            self._form = self._form_of(logits, labels)
            self._is_soft = self._form.is_one_hot(labels, logits)
            dtype = torch.promote_types(logits.dtype, torch.float32)
            self._layout, self._near = layout, self.weights.to(dtype).to(logits.device)
        if self._is_soft:
            return self._form.rows(labels).sum(0), None
        is_short = labels.is_cpu and labels.ndim == 1 and len(labels) <= SHORT_BATCH
        return labels.tolist() if is_short else labels, -100

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._is_soft or self._adjust_logits:
            return self._form.shifted(logits, adjustment(self._near))
        factors = self._form.spread(row_weights(labels, self._near), logits)
        return WithScaledGradient.apply(logits, factors)

    def _form_of(self, logits: Tensor, labels: Tensor) -> ScoreForm:
        for form in possible_forms(logits, labels):
            if form.num_classes == len(self.weights):
                return replace(form, inputs=self._inputs)
        raise ValueError(
            f"logits must hold {len(self.weights)} scores for each label; got shapes "
            f"{list(logits.shape)} and {list(labels.shape)}"
        )
