"""Pairs of an output and labels that fit in shape, and how well each agrees with a loss."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.inputs import as_scores, normalised_logs
from .batches import Path
from .losses import LossCall
from .scores import ScoreForm, possible_forms
from .trace import ModuleCall, Snapshot


class Match(NamedTuple):
    call: ModuleCall | None
    form: ScoreForm
    label_path: Path | None
    labels: Tensor
    output: Any


def fitting_pairs(
    outputs: list[tuple[Any, Any]], labels: dict[Path | None, Tensor], batch: Snapshot
) -> Iterator[Match]:
    for path, values in labels.items():
        for call, output in outputs:
            for form in possible_forms(output, values):
                if form.class_dim is None and _is_multi_label(form.scores(output), values, batch):
                    continue
                yield Match(call, form, path, values, output)


def _is_multi_label(scores: Tensor, labels: Tensor, batch: Snapshot) -> bool:
    """[rows, m] single logits are m tasks, unless an input has m tokens."""
    return (
        scores.ndim == 2
        and scores.shape[1] > 1
        and not any(
            part is not labels
            and part.shape[:2] == scores.shape
            and (part.ndim > 2 or not part.is_floating_point())
            for part in batch.tensors.values()
        )
    )


def of_each_kind(match: Match) -> list[Match]:
    if match.form.scores(match.output).min() < 0:
        return [match]
    return [match, match._replace(form=replace(match.form, inputs="probabilities"))]


def holds_probabilities(match: Match) -> bool:
    rows = match.form.rows(match.form.scores(match.output))
    if rows.ndim == 1 or not len(rows) or rows.min() < 0:
        return False
    return bool((rows.float().sum(1) - 1).abs().max() < (0.02 if rows.dtype.itemsize < 4 else 1e-4))


def fits(form: ScoreForm, loss: LossCall) -> bool:
    if loss.binary:
        return form.class_dim is None
    return form.class_dim is not None and loss.input.shape[loss.class_dim] == form.num_classes


def _loss_form(loss: LossCall) -> ScoreForm:
    if loss.binary:
        return ScoreForm((), None, 2, "logits" if "logits" in loss.name else "probabilities")
    return ScoreForm((), loss.class_dim, loss.input.shape[loss.class_dim])


def loss_rows(loss: LossCall) -> Tensor:
    return log_prob_rows(Match(None, _loss_form(loss), None, loss.target, loss.input))


def log_prob_rows(match: Match) -> Tensor:
    form = match.form
    rows = as_scores(form.rows(form.scores(match.output)), "logits", form.inputs)
    return normalised_logs(rows, form.inputs).clamp(min=-12)


def kept_rows(match: Match, loss: LossCall) -> Tensor | None:
    """Which rows of `match` the loss was given, if it was given their labels."""
    if not fits(match.form, loss):
        return None
    labels = match.form.label_rows(match.labels, match.form.scores(match.output))
    given = _loss_form(loss).label_rows(loss.target, loss.input)
    kept = torch.ones_like(labels, dtype=torch.bool)
    if len(given) != len(labels):
        kept = (labels >= 0) & (labels < match.form.num_classes)
    return kept if torch.equal(labels[kept], given.to(labels.device)) else None


def disagreement(match: Match, reference: Tensor, loss: LossCall | None) -> float:
    """The largest gap between log-probabilities, in units of what rounding explains."""
    rows = log_prob_rows(match)
    kept = None if loss is None else kept_rows(match, loss)
    rows = rows if kept is None else rows[kept]
    if rows.shape != reference.shape:
        return float("inf")
    halved = match.form.scores(match.output).dtype.itemsize < 4
    gap = (
        rows.nan_to_num(99) - reference.nan_to_num(99)
    ).abs() * reference.nan_to_num().exp().sqrt()
    return float(gap.max()) / (0.03 if halved else 1e-4) if len(gap) else 0.0
