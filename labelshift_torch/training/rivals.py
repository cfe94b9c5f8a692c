"""Settles which of several fitting batch parts is the labels, and which output the logits."""

import warnings
from collections.abc import Callable

from .batches import is_label_name, spelled
from .matching import Match, disagreement, log_prob_rows, of_each_kind
from .trace import Snapshot
from .usage import Output, Usage

USE_LOGITS_FN = "Pass logits_fn=lambda module, batch: ..., which returns a batch's logits."
USE_LABELS_FN = "Pass labels_fn=lambda batch: ..., which returns a batch's class indices."


def _narrowed(matches: list[Match], keep: Callable[[Match], object]) -> list[Match]:
    return [match for match in matches if keep(match)] or matches


def with_settled_labels(matches: list[Match], usage: Callable[[], Usage]) -> list[Match]:
    """The matches on the one part of the batch that is the labels."""
    evidence: list[Callable[[Match], object]] = [
        lambda m: m.label_path and is_label_name(m.label_path[-1]),
        lambda m: m.label_path in usage().compared,
        lambda m: not _is_row_id(m),
        lambda m: m.label_path in usage().read - usage().fed,
    ]
    for keep in evidence:
        if len({match.label_path for match in matches}) > 1:
            matches = _narrowed(matches, keep)
    paths = dict.fromkeys(match.label_path or () for match in matches)
    if len(paths) > 1:
        names = ", ".join(map(spelled, paths))
        raise ValueError(
            f"Several parts of the batch could be the labels ({names}), and validation_step does "
            f"not show which. {USE_LABELS_FN}"
        )
    return matches


def _is_row_id(match: Match) -> bool:
    values = match.form.label_rows(match.labels, match.form.scores(match.output))
    steps = values.diff()
    counts_up = len(values) > 3 and steps[0] > 0 and (steps == steps[0]).all()
    too_large = (values > match.form.num_classes) & (values != 255)
    return bool(counts_up or too_large.float().mean() > 0.5)


def _output(match: Match) -> Output:
    assert match.call is not None
    return Output(match.call.name, match.call.occurrence, match.form.path)


def _all_agree(matches: list[Match]) -> bool:
    """Whether they are one output, or the same scores in several guises."""
    first = matches[0]
    return all(
        _output(other) == _output(first)
        or any(
            disagreement(variant, log_prob_rows(reference), None) <= 1
            for variant in of_each_kind(other)
            for reference in of_each_kind(first)
        )
        for other in matches
    )


def settled_output(
    matches: list[Match], usage: Callable[[], Usage], batch: Snapshot, have_losses: bool
) -> tuple[Match, bool]:
    """The output to estimate on, and whether it is the module's prediction, fit to be corrected.

    `matches` come likeliest first. `have_losses`: each went into a loss on the labels.
    """
    if _all_agree(matches):
        return matches[0], True
    used, is_blend = usage(), False
    for groups in (used.scored, used.predicted, used.heaviest, used.blended):
        outputs = frozenset(map(_output, matches))
        if groups := {group & outputs for group in groups if group & outputs}:
            matches = [m for m in matches if any(_output(m) in group for group in groups)]
            if is_blend := any(len(group) > 1 for group in groups):
                break
    if not is_blend:
        matches = _narrowed(matches, lambda m: m.form.num_classes == matches[0].form.num_classes)
        matches = _narrowed(matches, lambda m: _output(m) not in used.fed)
        matches = _narrowed(matches, lambda m: m.form.path[-1:] == ("logits",))
        matches = _narrowed(matches, lambda m: _output(m).site == "")  # `forward` is what is served
        if _all_agree(matches):
            return matches[0], True
    is_one_head = len({(_output(m).site, m.form.path) for m in matches}) == 1
    have_losses = have_losses or all(frozenset([_output(m)]) in used.losses for m in matches)
    if not (is_blend or is_one_head or have_losses):
        raise ValueError(
            "Several outputs could be the logits, and validation_step does not show which. "
            + USE_LOGITS_FN
        )
    # Not chosen by its values, so that every rank takes the same.
    plain = _narrowed(matches, lambda m: m.call and any(map(batch.path_of, m.call.args)))
    match = next(m for m in plain if m.call is plain[-1].call)
    if is_one_head and not is_blend:
        return match, True
    warnings.warn(
        "LabelShiftCallback: validation_step combines several outputs of class scores, or treats "
        f"them alike. The mix is estimated from one of them ({_output(match).site or 'forward'}), "
        f"which is valid but may be less precise, and predictions cannot be corrected. "
        f"{USE_LOGITS_FN}",
        stacklevel=1,
    )
    return match, False
