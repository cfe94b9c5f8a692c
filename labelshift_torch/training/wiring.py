"""Works out from one validation step where a module's logits and labels are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Path
from .losses import LossCall
from .matching import (
    Match,
    disagreement,
    fits,
    fitting_pairs,
    holds_probabilities,
    kept_rows,
    log_prob_rows,
    loss_rows,
    of_each_kind,
)
from .rivals import USE_LABELS_FN, USE_LOGITS_FN, settled_output, with_settled_labels
from .scores import ScoreForm
from .trace import ModuleCall, Snapshot, Trace
from .usage import Usage, follows_logits

Argument = Path | bool | str | None  # a part of the batch, or a constant


@dataclass(frozen=True)
class Wiring:
    """How to get logits and labels from this module's batches."""

    form: ScoreForm
    label_path: Path | None
    ignored: tuple[int, ...]  # labels of rows that do not count
    padding: tuple[Path, float] | None  # positions where this input has this value do not count
    per_position: bool  # whether an example has several rows: tokens or pixels
    site: str | None  # the submodule whose output is read; None for the user's logits_fn
    occurrence: int
    # The site's arguments. None if the step prepares them, so that it has to be run itself.
    arguments: tuple[tuple[Argument, ...], dict[str, Argument]] | None
    # The submodules whose output is exactly the logits, outermost first: where to correct.
    outlets: dict[str, ScoreForm]

    @property
    def sees_labels(self) -> bool:
        if self.site is None or self.label_path is None:
            return False
        if self.arguments is None:
            return True
        passed = [*self.arguments[0], *self.arguments[1].values()]
        return any(isinstance(p, tuple) and p == self.label_path[: len(p)] for p in passed)


def discover(
    trace: Trace,
    batch: Snapshot,
    labels: dict[Path | None, Tensor],
    inputs: str | None,
    labels_are_given: bool,
    usage: Callable[[], Usage],
    given_output: Any = None,
) -> tuple[Wiring, Any]:
    """The wiring, and the output that holds this batch's logits.

    `labels` are the candidates, likeliest first. `given_output` is what `logits_fn` returned.
    The step's own loss, where it has one, is the evidence; without it, shapes are. Only where
    those leave rivals is `usage` asked.
    """
    outputs = [(call, call.output) for call in reversed(trace.calls)]
    matches = list(fitting_pairs(outputs, labels, batch))
    is_prediction = True
    if given_output is None:
        with_loss = _by_loss(matches, trace.losses, labels_are_given)
        rivals = [match for match, _ in with_loss]
        rivals = rivals or with_settled_labels(_outermost(matches, trace.module), usage)
        match, is_prediction = settled_output(rivals, usage, batch, bool(with_loss))
        loss = next((loss for rival, loss in with_loss if rival is match), None)
    else:
        given = _outermost(list(fitting_pairs([(None, given_output)], labels, batch)), trace.module)
        pairs = [(m, c) for m in given for c in trace.losses if kept_rows(m, c) is not None]
        pairs = [(m, c) for m, c in pairs if disagreement(m, loss_rows(c), c) <= 1] or pairs
        match = with_settled_labels([m for m, _ in pairs] or given, usage)[0]
        loss = next((c for m, c in pairs if m is match), None)
        matches = [other for other in matches if other.labels is match.labels]
    witness = loss if given_output is None else None
    if inputs is None and match.form.inputs == "logits" and holds_probabilities(match):
        # Even if a loss takes them for logits, as when a softmax is fed to cross_entropy.
        match, witness = match._replace(form=replace(match.form, inputs="probabilities")), None
    outlets = _outlets(match, matches, witness) if is_prediction else {}
    if inputs is not None:
        match = match._replace(form=replace(match.form, inputs=inputs))
        outlets = {name: replace(form, inputs=inputs) for name, form in outlets.items()}
    call = match.call
    if call is not None and not call.same_model:
        raise ValueError(
            "validation_step changes the model's parameters or mode before it computes the "
            f"logits, so the target would be scored by another model. {USE_LOGITS_FN}"
        )
    ignored = _ignored_labels(match.form, loss, trace.module)
    wiring = Wiring(
        match.form,
        match.label_path,
        ignored,
        _padding(match, batch, ignored),
        len(match.form.rows(match.form.scores(match.output))) > len(torch.atleast_1d(match.labels)),
        None if call is None else call.name,
        0 if call is None else call.occurrence,
        None if call is None else _arguments(call, batch),
        outlets,
    )
    return wiring, match.output


def _by_loss(
    matches: list[Match], losses: list[LossCall], labels_are_given: bool
) -> list[tuple[Match, LossCall]]:
    """The outputs that went into a loss on the likeliest labels that have one, the last first."""
    for labels in {id(match.labels): match.labels for match in matches}.values():
        found: list[tuple[Match, LossCall]] = []
        for order, loss in enumerate(losses):
            rivals = [
                match
                for match in matches
                if match.labels is labels and kept_rows(match, loss) is not None
                if match.call is not None and match.call.losses_before <= order
            ]
            found = [(match, loss) for match in _given_to(loss, rivals)] + found
        if found:
            return found
    if not labels_are_given and any(fits(m.form, loss) for m in matches[:1] for loss in losses):
        raise ValueError(
            f"The loss in validation_step is not on labels as the batch holds them. {USE_LABELS_FN}"
        )
    return []


def _given_to(loss: LossCall, rivals: list[Match]) -> list[Match]:
    variants = [variant for match in rivals for variant in of_each_kind(match)]
    errors = [disagreement(match, loss_rows(loss), loss) for match in variants]
    if variants and min(errors) <= 1:
        least = max(min(errors), 0.01)
        return [next(m for m, e in zip(variants, errors, strict=True) if e <= least)]
    # Scaled or averaged on the way; still a classifier's output.
    return [m for m in rivals if m.call is not None and m.call.parent is None] or rivals[:1]


def _outermost(matches: list[Match], module: nn.Module) -> list[Match]:
    """The matches on what the step itself gets from a model."""
    parts = dict(module.named_modules())
    matches = [
        match
        for match in matches
        if match.call is None
        or (match.call.parent is None and not follows_logits(parts[match.call.name]))
    ]
    if not matches:
        raise ValueError(
            "No output with one vector of class scores for each label was found in a validation "
            "batch. Each row (or token, or pixel) must have exactly one class. "
            f"{USE_LOGITS_FN} {USE_LABELS_FN}"
        )
    return matches


def _outlets(chosen: Match, matches: list[Match], loss: LossCall | None) -> dict[str, ScoreForm]:
    reference = log_prob_rows(chosen) if loss is None else loss_rows(loss)
    outlets: dict[str, ScoreForm] = {}
    if disagreement(chosen, reference, loss) > 1:
        return outlets
    outermost = chosen.call
    for match in matches:
        if match.call is None or match.labels is not chosen.labels:
            continue
        if outermost is None or match.call is outermost or match.call.is_inside(outermost):
            variants = [chosen] if match.call is chosen.call else of_each_kind(match)
            for variant in variants:
                if disagreement(variant, reference, loss) <= 1:
                    outlets.setdefault(match.call.name, variant.form)
                    outermost = outermost or match.call
    return outlets


def _arguments(
    call: ModuleCall, batch: Snapshot
) -> tuple[tuple[Argument, ...], dict[str, Argument]] | None:
    found: dict[int | str, Argument] = {}
    given: list[tuple[Any, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    for key, value in given:
        if value is None or isinstance(value, bool | str):
            found[key] = value
        elif call.same_precision and (path := batch.path_of(value)) is not None:
            found[key] = path
        else:
            return None
    return tuple(found[i] for i in range(len(call.args))), {k: found[k] for k in call.kwargs}


def _ignored_labels(form: ScoreForm, loss: LossCall | None, module: nn.Module) -> tuple[int, ...]:
    if loss is not None and not loss.binary and loss.ignore_index != -100:
        return (-100, loss.ignore_index)
    criteria = (nn.CrossEntropyLoss, nn.NLLLoss)
    ignored = {-100, *(m.ignore_index for m in module.modules() if isinstance(m, criteria))}
    if form.class_dim is not None:  # the usual marks for "no label"; -1 can be a binary class
        ignored |= {-1, 255} if form.num_classes < 255 else {-1}
    return tuple(sorted(ignored))


def _padding(match: Match, batch: Snapshot, ignored: tuple[int, ...]) -> tuple[Path, float] | None:
    """The input that marks padded tokens, since a target batch has no labels to mark them."""
    labels = match.labels
    if labels.ndim < 2:
        return None
    unlabelled = torch.isin(labels.long(), torch.tensor(ignored, device=labels.device))
    for path, part in batch.tensors.items():
        if path[-1:] == ("attention_mask",) and part.shape == labels.shape:
            return path, 0
    for path, part in batch.tensors.items():
        fitting = path != match.label_path and part.shape[: labels.ndim] == labels.shape
        if fitting and unlabelled.any():
            value = part[unlabelled].flatten()[0].item()
            if torch.equal(is_padding(part, value, labels.numel()), unlabelled.flatten()):
                return path, value
    return None


def is_padding(part: Tensor, value: float, positions: int) -> Tensor:
    return (part == value).reshape(positions, -1).all(1)
