"""Check a stream's batches without waiting for the device."""

import math

import torch
from torch import Tensor

from ..core.audit import LOWEST, NOT_FINITE, NOT_PROBABILITY, Audit
from ..core.inputs import Array, as_table
from ..core.numerics import at_least_float32

ROWS_TO_JUDGE = 8  # fewer rows of logits can look like probabilities by chance


def as_batch(values: Array, num_classes: int, device: torch.device | None) -> Tensor:
    """[n, K], or [n, 1] for two classes. Only the shape is checked."""
    table = at_least_float32(as_table(values, "logits", device))
    if len(table) and max(2, table.shape[1]) != num_classes:
        raise ValueError(
            f"logits must have shape [rows, {num_classes}], as the validation rows do; "
            f"got {list(table.shape)}. Give a single row as [1, {num_classes}]."
        )
    return table


def raise_faults_once(audit: Audit) -> None:
    """Raise the first fault since the last call, so that the stream can go on afterwards."""
    judged = Audit(audit.inputs, audit.marks.device)
    judged.merge(audit.rows, audit.marks)
    if audit.rows < ROWS_TO_JUDGE:
        judged.marks[LOWEST] = math.inf
    try:
        judged.raise_faults("the stream")
    except ValueError:
        audit.marks[[NOT_FINITE, NOT_PROBABILITY]] = math.inf
        raise
