"""Estimate from arrays that are already in memory."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..core.classes import ClassNames, label_array, listed_names
from ..core.inputs import INPUTS, Array, Batch, check_choice, score_width
from ..core.numerics import plain_torch
from ..estimators.base import Estimator, KeptRows
from .collector import Collector
from .estimate import Estimate
from .grouping import estimate_groups
from .plan import Plan
from .statistics import ShiftStatistics

# The most numbers that a method which needs only sums copies of each side, for later. At 1,000
# classes and 20,000 rows, this much adds about a tenth to its time.
COPIED_VALUES = {"source": 2**23, "target": 2**21}
STRATIFIED_ROWS = 50_000  # a small sample is drawn from this many, so that no class is left out


def estimate(
    val_logits: Array,
    val_labels: Array,
    target_logits: Array,
    method: str | Estimator = "auto",
    train_prior: Array | None = None,
    inputs: str = "logits",
    seed: int = 0,
    *,
    class_names: ClassNames | None = None,
    target_labels: Array | None = None,
    target_mask: Array | None = None,
    groups: Array | None = None,
) -> Estimate:
    """Estimate the target's class mix and the weights β from a classifier's outputs.

    Data frames, text labels, dicts and Series are matched to the classes by name.

    Args:
        val_logits: [n, K] outputs on held-out source rows, [n] for two classes, or [n, ..., K] for
            tokens or pixels.
        val_labels: [n] or [n, ...] their classes, by index or name. Rows with -100 are left out.
        target_logits: [m, K] or [m, ..., K] outputs on the unlabelled target rows.
        method: a method's name, or an estimator object with its own settings.
        train_prior: [K] the training mix (shares or counts), if it is not the validation mix.
        inputs: "logits", "probabilities", or "features" ([n, D], for the matching methods).
        seed: fixes every random choice.
        class_names: [K] names in the order of the columns, or a mapping such as `id2label`.
        target_labels: [m] labels of a randomly chosen few target rows, and -1 for the others.
        target_mask: [m] or [m, ...] the target rows that count, such as an attention mask.
        groups: [m] each target row's site, month or other key. `found.groups[key]` is then that
            group's own `Estimate`.

    Returns:
        An `Estimate`, which holds no reference to the arrays.

    Raises:
        BadRowError: a row holds NaN, contradicts `inputs`, or has a label that is no class.
        ValueError: shapes or names do not match, or the method cannot take this input.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]]
    >>> estimate(val, [0, 1], val + val[:1] * 2, method="bbse").target_prior
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """
    count = _count_classes(val_logits, val_labels, inputs, train_prior, class_names)
    statistics = ShiftStatistics(count, method, inputs, seed=seed, class_names=class_names)
    batches = _collect(
        statistics, val_logits, val_labels, target_logits, target_labels, target_mask
    )
    if statistics.plan.rows == "none":
        plan = statistics.plan.for_rows("sample")
        statistics.late_rows = partial(_kept_rows, plan, _copied_samples(plan, batches))
    found = statistics.estimate(train_prior=train_prior)
    if groups is None:
        return found
    return estimate_groups(found, [(target_logits, groups, batches["target"].mask)])


def sampled(
    val_logits: Array,
    val_labels: Array,
    inputs: str,
    seed: int,
    class_names: ClassNames | None,
    target_logits: Array | None = None,
    target_mask: Array | None = None,
    rows: str = "sample",
) -> ShiftStatistics:
    """Statistics that hold only checked rows: a "sample", or "all" that a method would keep."""
    check_choice(inputs, "inputs", INPUTS[:2])
    count = _count_classes(val_logits, val_labels, inputs, None, None)
    statistics = ShiftStatistics(count, "mlls", inputs, seed=seed, class_names=class_names)
    statistics.plan = statistics.plan.for_rows(rows)
    _collect(statistics, val_logits, val_labels, target_logits, None, target_mask)
    return statistics


def _collect(
    statistics: ShiftStatistics,
    val_logits: Array,
    val_labels: Array,
    target_logits: Array | None,
    target_labels: Array | None = None,
    target_mask: Array | None = None,
) -> dict[str, Batch]:
    statistics.names.update(source="val_logits", target="target_logits")
    statistics.label_names.update(source="val_labels", target="target_labels")
    tensors = [part for part in (val_logits, target_logits) if isinstance(part, Tensor)]
    unnamed = target_logits is not None and not hasattr(target_logits, "columns")
    if unnamed and statistics.classes.column_order(val_logits, "val_logits"):
        raise ValueError(
            "the columns of val_logits are not in the order of the classes, and target_logits "
            "has no column names to match. Give both as data frames, or neither."
        )
    for scores, name in ((val_logits, "val_logits"), (target_logits, "target_logits")):
        statistics.classes = statistics.classes.with_columns(scores, name)
    device = tensors[0].device if tensors else None
    batches = {"source": statistics.update("source", val_logits, val_labels, None, device)}
    if target_logits is not None:
        batches["target"] = statistics.update("target", target_logits, target_labels, target_mask)
    return batches


def _sample_of(batch: Batch, limit: int, seed: int) -> Tensor:
    """The places of at most `limit` random rows that count, in proportion from each class."""
    places = None if batch.mask is None else batch.mask.nonzero()[:, 0]
    rows, device = len(batch.scores if places is None else places), batch.scores.device
    if rows <= limit:
        return torch.arange(rows, device=device) if places is None else places
    size = limit if batch.labels is None else min(rows, max(limit, STRATIFIED_ROWS))
    chosen = np.random.default_rng(seed % 2**32).choice(rows, size, replace=False)
    index = torch.from_numpy(chosen).to(device)
    index = index if places is None else places[index]
    if batch.labels is not None:
        index = index[batch.labels[index].long().argsort(stable=True)]
        index = index[torch.arange(limit, device=device) * size // limit]
    return index.sort().values


@plain_torch()
def _copied_samples(plan: Plan, batches: dict[str, Batch]) -> dict[str, Batch]:
    """A bounded random sample of each side's rows, as they were given."""
    places: dict[str, Tensor] = {}
    sizes = []
    for side, batch in batches.items():
        width = batch.scores.shape[1]
        limit = min(plan.capacity(plan.row_width), COPIED_VALUES[side] // width)
        places[side] = _sample_of(batch, limit, 2 * plan.seed + len(places))
        sizes.append(len(places[side]) * width * batch.scores.itemsize // 8 * 8 + 8)
    # One block from NumPy, which asks for huge pages: small ones would double an estimate's time.
    blocks = torch.from_numpy(np.empty(sum(sizes), np.uint8)).split(sizes)
    copies = {}
    for (side, (table, labels, _)), block in zip(batches.items(), blocks, strict=True):
        index, width = places[side], table.shape[1]
        out = block.view(table.dtype)[: len(index) * width].view(-1, width)
        rows = torch.index_select(table, 0, index, out=out if table.is_cpu else None)
        copies[side] = Batch(rows, None if labels is None else labels[index], None)
    return copies


def _kept_rows(plan: Plan, batches: dict[str, Batch]) -> KeptRows:
    collector = Collector(plan, batches["source"].scores.device)
    for side, batch in batches.items():
        collector.add(side, batch)
    return collector.kept_rows()


def _count_classes(
    scores: Array,
    labels: Array,
    inputs: str,
    train_prior: Array | None,
    class_names: ClassNames | None,
) -> int:
    if inputs != "features":
        return score_width(scores, "val_logits")
    if class_names is not None:
        return len(listed_names(class_names))
    if train_prior is not None:
        return len(train_prior)
    values = label_array(labels)
    if values.dtype.kind == "U":
        return max(2, len(np.unique(values)))
    return max(2, int(np.nan_to_num(values, nan=0, posinf=0).max(initial=0)) + 1)
