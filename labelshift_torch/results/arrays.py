"""Estimate from arrays that are already in memory."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..core.inputs import Array, as_column, as_table, as_tensor, in_columns_of
from ..estimators.base import Estimator, KeptRows
from .estimate import Estimate
from .statistics import ShiftStatistics

COPIED_VALUES = 2**19  # copying larger arrays would add much to an estimate's time and memory


def estimate(
    val_logits: Array,
    val_labels: Array,
    target_logits: Array,
    method: str | Estimator = "auto",
    train_prior: Array | None = None,
    inputs: str = "logits",
    seed: int = 0,
    *,
    class_names: Sequence[str] | None = None,
    target_labels: Array | None = None,
) -> Estimate:
    """Estimate the target's class mix and the weights β from a classifier's outputs.

    Args:
        val_logits: [n, K] outputs on held-out source rows, or [n] for two classes.
        val_labels: [n] their class indices.
        target_logits: [m, K] outputs on the unlabelled target rows.
        method: a method's name, or an estimator object with its own settings.
        train_prior: [K] the training mix (shares or counts), if it is not the validation mix.
        inputs: "logits", "probabilities", or "features" ([n, D], for the matching methods).
        seed: fixes every random choice.
        class_names: [K] names for the report and plots.
        target_labels: [m] labels of a randomly chosen few target rows, and -1 for the others.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]]
    >>> estimate(val, [0, 1], val + val[:1] * 2, method="bbse").target_prior
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """
    given = [part for part in (val_logits, target_logits) if isinstance(part, Tensor)]
    source = as_table(val_logits, "val_logits", given[0].device if given else None)
    classes = max(2, source.shape[1])
    if inputs == "features":
        classes = _classes_of_features(val_labels, train_prior, class_names)
    target = as_table(in_columns_of(val_logits, target_logits), "target_logits", source.device)
    labels = as_column(val_labels, "val_labels", len(source), source.device)
    statistics = ShiftStatistics(classes, method, inputs, seed=seed)
    statistics.names.update(source="val_logits", target="target_logits")
    statistics.label_names.update(source="val_labels", target="target_labels")
    statistics.update_source(source, labels)
    statistics.update_target(target, labels=target_labels)
    if statistics.plan.rows == "none":
        held = [t if t.numel() > COPIED_VALUES else t.clone() for t in (source, labels, target)]
        statistics.late_rows = partial(_sample_rows, statistics, *held)
    return statistics.estimate(train_prior=train_prior, class_names=class_names)


def _sample_rows(
    first: ShiftStatistics, source: Tensor, labels: Tensor, target: Tensor
) -> KeptRows:
    """Methods that need only sums read the arrays again if correction or a test needs rows."""
    plan = first.plan
    again = ShiftStatistics(plan.num_classes, "bbse", plan.inputs, keep_rows=True, seed=plan.seed)
    again.update_source(source, labels)
    again.update_target(target)
    for name in ("confusion", "target_mean"):
        if not torch.allclose(getattr(first, name), getattr(again, name), rtol=1e-6, atol=1e-12):
            raise ValueError(
                "val_logits or target_logits were overwritten after the estimate, which does not "
                "copy large arrays. Pass copies, or call estimate again."
            )
    evidence = again.source_evidence(None)
    return evidence.source, evidence.target


def _classes_of_features(
    labels: Array, train_prior: Array | None, class_names: Sequence[str] | None
) -> int:
    for listing in (train_prior, class_names):
        if listing is not None:
            return len(listing)
    values = as_tensor(labels, "val_labels").float().nan_to_num(0, 0, 0)
    return max(2, int(values.max()) + 1) if values.numel() else 2
