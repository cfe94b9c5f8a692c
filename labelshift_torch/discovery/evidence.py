"""Settles which output is the logits and which part of the batch the labels.

The evidence is what the step does: the labels are what it brings together with an output. Where
that leaves a choice that could be wrong, it stops and names the argument to pass.
"""

import warnings
from collections.abc import Callable

from torch import Tensor

from ..tracing.loss_call import LossCall
from ..tracing.nested import is_label_name, spelled, tensors
from ..tracing.score_form import ScoreForm
from ..tracing.tape import Meeting, tensors_among
from .candidates import Candidate, all_agree, kinds, log_probabilities, same_labels
from .observation import Observation

USE_LOGITS_FN = "Pass logits_fn=lambda module, batch: ..., which returns a batch's logits."
USE_LABELS_FN = "Pass labels_fn=lambda batch: ..., which returns a batch's class indices."
_PROJECTING = {"linear", "matmul", "mm", "bmm", "einsum", "cdist", "cosine_similarity"}


def _narrowed(rivals: list[Candidate], keep: Callable[[Candidate], object]) -> list[Candidate]:
    return [rival for rival in rivals if keep(rival)] or rivals


def losses_of(rival: Candidate, seen: Observation) -> list[LossCall]:
    """torch's classification losses that the step computed on this output and these labels."""
    return [
        loss
        for loss, of_input, of_target in seen.losses
        if _has_classes_of(rival, loss) and (rival.call is None or rival.output in of_input.outputs)
        if (
            (rival.label_path in of_target.parts and not of_target.changed)
            or same_labels(rival, loss.target)
        )
        if of_target.changed
        or same_labels(rival, loss.target) is not False
        or _is_reordered(rival, loss)
    ]


def _is_reordered(rival: Candidate, loss: LossCall) -> bool:
    """Whether the loss has the same pairs of prediction and label, in another order."""

    def pairs(form: ScoreForm, scores: Tensor, labels: Tensor) -> Tensor:
        predictions = log_probabilities(form, scores).argmax(1)
        return (form.label_rows(labels, scores) * form.num_classes + predictions).sort().values

    theirs = pairs(loss.form, loss.input, loss.target)
    is_probability = loss.binary and 0 <= rival.scores.min() <= rival.scores.max() <= 1
    forms = kinds(rival.form, rival.scores)[: 1 + bool(is_probability)]
    return any(theirs.equal(pairs(form, rival.scores, rival.labels)) for form in forms)


def _has_classes_of(rival: Candidate, loss: LossCall) -> bool:
    return loss.form.num_classes == rival.form.num_classes and loss.binary == (
        rival.form.class_dim is None
    )


def meetings_of(rival: Candidate, seen: Observation) -> list[Meeting]:
    """Where the step's own code brings this output and these labels together."""
    return [
        meeting
        for meeting in seen.meetings()
        if rival.label_path in meeting.of_labels.parts and not meeting.operation.nested
        if rival.call is None or rival.output in meeting.of_scores.outputs
    ]


def with_settled_labels(rivals: list[Candidate], seen: Observation, given: bool) -> list[Candidate]:
    """The rivals on the one part of the batch that is the labels. They come likeliest first."""
    if confirmed := [rival for rival in rivals if losses_of(rival, seen)]:
        return [
            r
            for r in rivals
            if r.labels is confirmed[0].labels and (losses_of(r, seen) or not _is_nested(r))
        ]
    rivals = [rival for rival in rivals if not _is_nested(rival)]
    if not rivals:
        raise ValueError(
            "No output with one vector of class scores for each label was found in a validation "
            "batch. Each row (or token, or pixel) must have exactly one class. "
            f"{USE_LOGITS_FN} {USE_LABELS_FN}"
        )
    returned = {p for part in tensors(seen.result).values() for p in seen.origins(part).parts}
    for keep in (
        lambda r: r.label_path and is_label_name(r.label_path[-1]),
        lambda r: meetings_of(r, seen),
        lambda r: not _is_row_id(r),
        lambda r: r.label_path not in seen.fed,
        lambda r: r.label_path in returned,
    ):
        if len({rival.label_path for rival in rivals}) > 1:
            rivals = _narrowed(rivals, keep)
    if len(paths := dict.fromkeys(rival.label_path or () for rival in rivals)) > 1:
        raise ValueError(
            f"Several parts of the batch could be the labels ({', '.join(map(spelled, paths))}), "
            f"and the step does not show which. {USE_LABELS_FN}"
        )
    if not given and _labels_were_changed(rivals, seen):
        raise ValueError(
            f"The step does not use the labels as the batch holds them. {USE_LABELS_FN}"
        )
    return rivals


def are_features(rival: Candidate, seen: Observation) -> bool:
    """Whether the step makes its logits from this output, as a cosine or zero-shot head does."""
    if losses_of(rival, seen):
        return False
    for operation in seen.operations:
        if operation.name.strip("_") in _PROJECTING:
            given = [seen.origins(part) for part in tensors_among(operation.args)]
            if any(rival.output in origins.outputs for origins in given):
                return not any(rival.label_path in origins.parts for origins in given)
    return any(
        rival.output in of_input.outputs and rival.label_path in of_target.parts
        for loss, of_input, of_target in seen.losses
        if not loss.binary and loss.form.num_classes != rival.form.num_classes
    )


def is_window(rival: Candidate, seen: Observation) -> bool:
    """Whether the step pastes this map into another, which one window may fill only by chance."""
    return rival.scores.ndim > 3 and any(
        rival.output in seen.origins(part).outputs and part.ndim == rival.scores.ndim
        for operation in seen.operations
        if operation.name == "__setitem__"
        for part in tensors_among(operation.args[2:])
    )


def are_usable(rivals: list[Candidate], seen: Observation) -> bool:
    """An output inside a network counts only if a loss confirms it."""
    return any(not _is_nested(rival) or losses_of(rival, seen) for rival in rivals)


def _is_nested(rival: Candidate) -> bool:
    return rival.call is not None and rival.call.nested


def _labels_were_changed(rivals: list[Candidate], seen: Observation) -> bool:
    """Whether a loss or a comparison has other labels, and none has these."""
    for loss, of_input, _ in seen.losses:
        if any(
            _has_classes_of(r, loss) and (not r.call or r.output in of_input.outputs)
            for r in rivals
        ):
            return True
    verdicts = {
        not meeting.of_labels.changed or same_labels(rival, meeting.labels)
        for rival in rivals
        for meeting in meetings_of(rival, seen)
        if not meeting.labels.is_floating_point()
        and meeting.operation.name in ("eq", "ne", "__eq__")
    }
    return False in verdicts and True not in verdicts


def _is_row_id(rival: Candidate) -> bool:
    values = rival.label_rows
    steps = values.diff()
    counts_up = len(values) > 3 and steps[0] > 0 and (steps == steps[0]).all()
    too_large = (values > rival.form.num_classes) & (values != 255)
    return bool(counts_up or too_large.float().mean() > 0.5)


def scored(rivals: list[Candidate], seen: Observation) -> list[Candidate]:
    """The rivals that the step set against the labels."""
    return [rival for rival in rivals if losses_of(rival, seen) or meetings_of(rival, seen)]


def settled_output(rivals: list[Candidate], seen: Observation) -> tuple[Candidate, bool]:
    """The output to estimate on, and whether it is the module's prediction, fit to be corrected.

    Any classifier's scores give a valid estimate, but only the one that is served may be corrected.
    """
    met = scored(_narrowed(rivals, lambda r: losses_of(r, seen)), seen)
    returned = {
        o for part in tensors(seen.result).values() if part.ndim for o in seen.origins(part).outputs
    }
    rivals = met or _narrowed(
        _narrowed(rivals, lambda r: r.output in returned), lambda r: r.output not in seen.fed
    )
    outputs = {rival.output for rival in rivals}
    is_blend = any(
        len(m.of_scores.outputs & outputs) > 1 and m.scores.ndim
        for r in met
        for m in meetings_of(r, seen)
    )
    if not is_blend:
        loss_calls = {id(loss.input) for loss, _, _ in seen.losses}
        for keep in (
            lambda r: any(id(m.scores) not in loss_calls for m in meetings_of(r, seen)),  # a metric
            lambda r: r.form.path[-1:] == ("logits",),
            lambda r: r.call and r.call.name == "",  # `forward` is what is served
        ):
            if all_agree(rivals):
                break
            rivals = _narrowed(rivals, keep)
        if all_agree(rivals):
            return rivals[0], True
    is_one_head = len({(r.call and r.call.name, r.form.path) for r in rivals}) == 1
    if not (met or is_one_head):
        raise ValueError(
            "Several outputs could be the logits, and the step does not show which. "
            + USE_LOGITS_FN
        )
    chosen = _narrowed(rivals, lambda rival: rival.call and rival.call.arguments)[0]
    if is_one_head and not is_blend:
        return chosen, True
    name = (chosen.call and chosen.call.name) or "forward"
    warnings.warn(
        "labelshift_torch: the step combines several outputs of class scores, or treats them "
        f"alike. The mix is estimated from one of them ({name}), which is valid but may be less "
        f"precise, and predictions cannot be corrected. {USE_LOGITS_FN}",
        stacklevel=1,
    )
    return chosen, False
