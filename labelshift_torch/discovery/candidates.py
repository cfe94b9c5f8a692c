"""Pairs of an output and labels that fit in shape, and comparisons of their values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.inputs import as_scores, normalised_logs
from ..tracing.nested import Path
from ..tracing.score_form import ScoreForm, possible_forms
from ..tracing.tape import Output
from .observation import ModuleCall, Observation, may_be_labels, sums_to_one


class Candidate(NamedTuple):
    call: ModuleCall | None  # None for what `logits_fn` returned
    form: ScoreForm
    scores: Tensor
    label_path: Path | None
    labels: Tensor

    @property
    def output(self) -> Output | None:
        call = self.call
        return None if call is None else Output(call.name, call.occurrence, self.form.path)

    @property
    def label_rows(self) -> Tensor:
        return self.form.label_rows(self.labels, self.scores)


def candidates(
    outputs: list[tuple[ModuleCall | None, Any]],
    labels: dict[Path | None, Tensor],
    seen: Observation,
) -> Iterator[Candidate]:
    for path, values in labels.items():
        if not may_be_labels(values):
            continue
        are_indices = not values.is_floating_point() or bool((values == values.round()).all())
        for call, output in outputs:
            for form in possible_forms(output, values):
                scores = form.scores(output)
                if form.is_one_hot(values, scores):
                    fits = sums_to_one(values, form.class_dim or 0)
                else:
                    fits = are_indices and not _is_multi_label(form, scores, values, seen)
                if fits:
                    yield Candidate(call, form, scores, path, values)


def _is_multi_label(form: ScoreForm, scores: Tensor, labels: Tensor, seen: Observation) -> bool:
    """[rows, m] single logits are m tasks, unless an input has m tokens. So are m masks."""
    if form.class_dim is not None or scores.ndim < 2 or scores.shape[1] == 1:
        return False
    if scores.ndim > 3:
        return not any(p.ndim > scores.ndim for p in seen.parts.values())
    return scores.ndim == 2 and not any(
        part is not labels
        and part.shape[:2] == scores.shape
        and (part.ndim > 2 or not part.is_floating_point())
        for part in seen.parts.values()
    )


def kinds(form: ScoreForm, scores: Tensor) -> list[ScoreForm]:
    """`form` as logits and, if the values allow it, as probabilities."""
    names = ("logits", "probabilities")[: 1 + bool(scores.numel() and scores.min() >= 0)]
    return [replace(form, inputs=name) for name in names]


def holds_probabilities(form: ScoreForm, scores: Tensor) -> bool:
    rows = form.rows(scores)
    if rows.ndim == 1 or not len(rows) or rows.min() < 0:
        return False
    return bool((rows.float().sum(1) - 1).abs().max() < (0.02 if rows.dtype.itemsize < 4 else 1e-4))


def log_probabilities(form: ScoreForm, scores: Tensor) -> Tensor:
    rows = as_scores(form.rows(scores), "logits", form.inputs)
    return normalised_logs(rows, form.inputs).clamp(min=-12)


def agreeing(form: ScoreForm, scores: Tensor, reference: Tensor) -> ScoreForm | None:
    """`form`, of the kind in which `scores` give the `reference` log-probabilities, if any does."""
    tolerance = 0.03 if scores.dtype.itemsize < 4 else 1e-4
    gaps = {}
    for kind in kinds(form, scores):
        rows = log_probabilities(kind, scores)
        if rows.shape == reference.shape and len(rows):
            gap = (rows.nan_to_num(99) - reference.nan_to_num(99)).abs()
            gaps[kind] = float((gap * reference.nan_to_num().exp().sqrt()).max())
    best = min(gaps, key=gaps.__getitem__, default=None)
    return best if best is not None and gaps[best] <= tolerance else None


def all_agree(rivals: list[Candidate]) -> bool:
    """Whether they are one output, or the same scores in several guises."""
    first = rivals[0]
    references = [log_probabilities(kind, first.scores) for kind in kinds(first.form, first.scores)]
    return all(
        other.output == first.output
        or any(agreeing(other.form, other.scores, r) for r in references)
        for other in rivals
    )


def same_labels(candidate: Candidate, given: Tensor) -> bool | None:
    """Whether `given` has the candidate's labels wherever it has any; None if not comparable."""
    form, ours = candidate.form, candidate.label_rows
    if given.numel() == len(ours):
        theirs = given.reshape(-1).float().round().long()
    elif given.shape == candidate.scores.shape:
        theirs = form.label_rows(given, candidate.scores)
    else:
        return None
    named = (theirs >= 0) & (theirs < form.num_classes)
    return torch.equal(theirs[named], ours.to(theirs.device)[named])
