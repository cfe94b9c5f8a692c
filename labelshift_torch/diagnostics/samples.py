"""A bounded random sample of checked rows, from arrays of any length."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.audit import Audit
from ..core.inputs import (
    INPUTS,
    Array,
    as_labels,
    as_table,
    both_columns,
    check_choice,
    normalised_logs,
)
from ..core.numerics import at_least_float32, piece_rows, working_device
from ..core.randomness import drawn
from ..core.rows import DENSE_CLASSES, TOP_SCORES, Rows, RowSample


def random_order(length: int, seed: int, device: torch.device) -> Tensor:
    """A permutation that is the same on every device."""
    return drawn(torch.randperm, length, seed=seed, device=device)


def at_most(rows: Rows, limit: int, seed: int) -> Rows:
    if len(rows) <= limit:
        return rows
    return rows[random_order(len(rows), seed, rows.values.device)[:limit]]


def halves(rows: Rows, seed: int) -> tuple[Rows, Rows]:
    """A random split; the second half gets an odd row."""
    order = random_order(len(rows), seed, rows.values.device)
    return rows[order[: len(rows) // 2]], rows[order[len(rows) // 2 :]]


def sampled_rows(
    values: Array,
    name: str,
    inputs: str,
    limit: int,
    seed: int,
    device: torch.device | None = None,
) -> tuple[Rows, Tensor]:
    """Log-probabilities of at most `limit` random rows, and which they are. All are checked."""
    check_choice(inputs, "inputs", INPUTS[:2])
    table = as_table(values, name, device)
    if not len(table):
        raise ValueError(f"there are no rows in {name}; at least one is needed")
    classes, device = max(2, table.shape[1]), working_device(table.device)
    step = piece_rows(classes, device)
    audit = Audit(inputs, table.device)
    for piece in table.split(step):
        audit.scores(at_least_float32(piece))
    audit.raise_faults(name)

    chosen = torch.arange(min(limit, len(table)), device=table.device)
    if len(table) > limit:
        chosen = random_order(len(table), seed, table.device)[:limit].sort().values
    kept = RowSample(limit, seed)
    for index in chosen.split(step):
        scores = both_columns(at_least_float32(table[index].to(device)), inputs)
        top = TOP_SCORES if classes > DENSE_CLASSES else None
        kept.add(Rows.of(normalised_logs(scores, inputs), top), None)
    rows = kept.rows()
    assert rows is not None
    return rows, chosen


def sampled_source(values: Array, labels: Array, inputs: str, limit: int, seed: int) -> Rows:
    rows, chosen = sampled_rows(values, "val_logits", inputs, limit, seed)
    checked = as_labels(labels, "val_labels", len(values), rows.num_classes, chosen.device)
    return replace(rows, labels=checked[chosen].to(rows.values.device))
