"""Works out from one validation step where a module's logits and labels are."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..tracing.loss_call import LossCall
from ..tracing.nested import Path, tensors
from ..tracing.score_form import ScoreForm, possible_forms
from ..tracing.wrapping import submodules
from .candidates import Candidate, agreeing, candidates, holds_probabilities, log_probabilities
from .evidence import (
    USE_LOGITS_FN,
    are_features,
    are_usable,
    is_window,
    losses_of,
    meetings_of,
    scored,
    settled_output,
    with_settled_labels,
)
from .host import Hints
from .observation import Arguments, ModuleCall, Observation, may_be_labels
from .positions import Padding, Selection, selection_in

_NUDGE = 0.25  # of a logit: small enough to stay linear, and large beside bfloat16's rounding


@dataclass(frozen=True)
class Wiring:
    """How to get logits and labels from this module's batches."""

    form: ScoreForm
    label_path: Path | None
    ignored: tuple[int, ...]  # labels that the step leaves out
    site: str | None  # the submodule whose output is read; None for the user's `logits_fn`
    occurrence: int
    arguments: Arguments | None  # the site's; None if the step has to be run to prepare them
    outlets: dict[str, ScoreForm]  # whose output is exactly the logits, outermost first
    heads: dict[str, ScoreForm]  # whose outputs the step scores, alone or blended
    head_scale: float  # how far the scored logits move when those of all heads move by 1
    selection: Selection | None = None
    paddings: tuple[Padding, ...] = ()
    example_dim: int | None = None  # of the labels, where an example has many tokens or pixels
    reads_input: bool = False  # the site is a loss or metric, and the logits are what it is given

    @property
    def needs_own_pass(self) -> bool:
        """Whether a validation step cannot show the logits, or only after `heads` were edited."""
        return self.site is None or (self.reads_input and bool(self.heads))

    @property
    def sees_labels(self) -> bool:
        if self.site is None or self.label_path is None:
            return False
        passed = (
            [()] if self.arguments is None else [*self.arguments[0], *self.arguments[1].values()]
        )
        return any(isinstance(p, tuple) and p == self.label_path[: len(p)] for p in passed)


def discover(
    step: Observation, given: Observation | None, labels: dict[Path | None, Tensor], hints: Hints
) -> tuple[Wiring, Tensor]:
    """The wiring, and this batch's scores.

    `given` is what `logits_fn` did, and `labels` are the candidates, likeliest first.
    """
    seen = step if given is None else given
    rivals, criterion = _rivals(step, given, labels)
    rivals = with_settled_labels(rivals, step, hints.labels_fn is not None)
    chosen, is_prediction = settled_output(rivals, step) if rivals[0].call else (rivals[0], True)
    call, losses = criterion or chosen.call, losses_of(chosen, step)
    if call is not None and not call.same_model:
        raise ValueError(
            "The step changes the model's parameters or mode before it computes the logits, so "
            f"the target would be scored by another model. {USE_LOGITS_FN}"
        )
    chosen = chosen._replace(
        form=replace(chosen.form, inputs=hints.inputs or _kind(chosen, losses, seen))
    )
    outlets = _outlets(chosen, seen) or _resampled(chosen, seen)
    if chosen.call is not None:
        rivals = [chosen if r.output == chosen.output else r for r in scored(rivals, step)]
        rivals = [r for r in rivals if r.form.num_classes == chosen.form.num_classes] or [chosen]
        heads, scale = {r.call.name: r.form for r in rivals if r.call}, _head_scale(rivals, step)
        if not is_prediction or not _reaches_its_loss_as_it_is(chosen, losses, step):
            outlets = {}
    else:
        heads, scale = dict(list(outlets.items())[-1:]), 1.0
    selection = None if hints.mask_fn or not chosen.call else selection_in(step, chosen)
    site: tuple[str | None, int, Arguments | None] = (
        (None, 0, None) if call is None else (call.name, call.occurrence, call.arguments)
    )
    ignored = _ignored_labels(chosen.form, losses, step.module)
    wiring = Wiring(
        chosen.form, chosen.label_path, ignored, *site, outlets, heads, scale, selection
    )
    return replace(wiring, reads_input=criterion is not None), chosen.scores


def _rivals(
    step: Observation, given: Observation | None, labels: dict[Path | None, Tensor]
) -> tuple[list[Candidate], ModuleCall | None]:
    """Among the outputs or, if the step itself makes the logits, what a criterion is given."""

    def among(outputs: list[Any]) -> list[Candidate]:
        whole = list(candidates(outputs, labels, step))
        found = whole or candidates(outputs, _leading(step, labels), step)
        return [r for r in found if not (are_features(r, step) or is_window(r, step))]

    if given is not None:
        return among([(None, given.result)]), None
    if are_usable(rivals := among([(call, call.output) for call in step.calls]), step):
        return rivals, None
    step.look_inside()
    if are_usable(rivals := among([(call, call.output) for call in step.calls]), step):
        return rivals, None
    for criterion in step.criteria:
        rivals = among([(None, criterion.output)])
        if rivals := [rival for rival in rivals if not may_be_labels(rival.scores.flatten())]:
            return rivals, criterion
    return [], None


def _resampled(chosen: Candidate, seen: Observation) -> dict[str, ScoreForm]:
    """The network whose maps of scores were resized, or stitched from windows, into the logits."""
    whole = chosen.scores
    maps = {
        (call.name, path): (call, part)
        for call in seen.calls
        for path, part in tensors(call.output).items()
        if part.ndim == whole.ndim > 3 and part.shape[1] == whole.shape[1]
        if part.shape != whole.shape
    }
    if chosen.call is not None or len(maps) != 1:
        return {}
    (name, path), (call, part) = maps.popitem()
    form = replace(chosen.form, path=path, inputs="logits")
    inputs = _kind(chosen._replace(call=call, form=form, scores=part), [], seen)
    return {name: replace(form, inputs=inputs)}


def _leading(step: Observation, labels: dict[Path | None, Tensor]) -> dict[Path | None, Tensor]:
    """Labels that the step cuts to their first rows, as the model has done with its logits."""
    return {
        path: operation.result
        for path, part in labels.items()
        for operation in step.operations
        if operation.name == "__getitem__" and operation.args[0] is part
        if isinstance(operation.args[1], slice) and not operation.args[1].start
    }


def _kind(chosen: Candidate, losses: list[LossCall], seen: Observation) -> str:
    """Probabilities are known by their sum, or as one a row by their loss or their last layer."""
    form, scores = chosen.form, chosen.scores
    if form.class_dim is not None or not 0 <= scores.min() <= scores.max() <= 1:
        return "probabilities" if holds_probabilities(form, scores) else "logits"
    for loss in losses:
        if kind := agreeing(form, scores, log_probabilities(loss.form, loss.input)):
            return kind.inputs
    last = [submodules(seen.module)[n] for n, _ in (chosen.call.last_layers if chosen.call else [])]
    leaves = [part for part in last if next(part.children(), None) is None]
    return "probabilities" if leaves and isinstance(leaves[0], nn.Sigmoid) else "logits"


def _reaches_its_loss_as_it_is(
    chosen: Candidate, losses: list[LossCall], seen: Observation
) -> bool:
    unchanged = [loss for loss, of_input, _ in seen.losses if not of_input.changed]
    return not losses or any(
        any(loss is other for other in unchanged)
        or agreeing(chosen.form, chosen.scores, log_probabilities(loss.form, loss.input))
        for loss in losses
    )


def _outlets(chosen: Candidate, seen: Observation) -> dict[str, ScoreForm]:
    reference, outlets = log_probabilities(chosen.form, chosen.scores), {}
    later = seen.calls[seen.calls.index(chosen.call) :] if chosen.call else seen.calls
    for call in reversed(later):
        for name, output in [(call.name, call.output), *call.last_layers]:
            for form in possible_forms(output, chosen.labels):
                if name not in outlets and (kind := agreeing(form, form.scores(output), reference)):
                    outlets[name] = (
                        chosen.form if call is chosen.call and name == call.name else kind
                    )
    return outlets


def _head_scale(heads: list[Candidate], seen: Observation) -> float:
    first = heads[0]
    used = [(loss.form, loss.input) for loss in losses_of(first, seen)]
    used += [
        (first.form, m.scores)
        for m in meetings_of(first, seen)
        if m.scores.shape == first.scores.shape
    ]
    used = [(form, scores) for form, scores in used if scores.is_floating_point()]
    if not used or not seen.origins(used[0][1]).changed:
        return 1.0
    (form, scores), odds = used[0], []
    for nudge in (0, _NUDGE):
        offsets = first.scores.new_zeros(first.form.num_classes)
        offsets[1] = nudge
        moved = {
            id(h.form.scores(h.call.returned)): h.form.shifted(h.scores, offsets)
            for h in heads
            if h.call
        }
        values = seen.replayed(moved).get(id(scores), scores)
        if holds_probabilities(form, values):
            form = replace(form, inputs="probabilities")
        rows = form.rows_of_kind(values, "logits")
        odds.append(rows if rows.ndim == 1 else rows[:, 1] - rows[:, 0])
    scale = float((odds[1] - odds[0]).nanmedian()) / _NUDGE
    return scale if 0.01 < scale < float("inf") else 1.0


def _ignored_labels(form: ScoreForm, losses: list[LossCall], module: nn.Module) -> tuple[int, ...]:
    """The loss's own `ignore_index`, and any other mark for "no label" that is no class."""
    marks = {-100, 255, *([] if form.class_dim is None else [-1])}  # −1 can be a binary class
    marks |= {getattr(part, "ignore_index", None) for part in module.modules()}  # type: ignore[misc]
    outside = {m for m in marks if isinstance(m, int) and not 0 <= m < form.num_classes}
    return tuple(sorted(outside | {loss.ignore_index for loss in losses}))
