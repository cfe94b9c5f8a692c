"""Check a stream's batches without waiting for the device."""

import math

import torch
from torch import Tensor

from ..core.audit import LOWEST, NOT_FINITE, NOT_PROBABILITY, Audit
from ..core.inputs import Array, as_table, as_tensor
from ..core.numerics import at_least_float32

# Fewer logits than these can look like probabilities by chance, above all with one score a row.
ROWS_TO_JUDGE, SCORES_TO_JUDGE = 8, 256


def as_batch(values: Array, num_classes: int, two_columns: bool, device: torch.device) -> Tensor:
    """[n, K], or [n, 1] for two classes. Only the shape is checked.

    Where validation rows came in `two_columns`, two bare numbers could be one row or two.
    """
    values = as_tensor(values, "logits", device)
    if two_columns and values.shape == (2,):
        raise ValueError("logits of shape [2] are ambiguous: give one row as [1, 2], two as [2, 1]")
    table = at_least_float32(as_table(values, "logits"))
    if len(table) and max(2, table.shape[1]) != num_classes:
        raise ValueError(
            f"logits must have shape [rows, {num_classes}], as the validation rows do; "
            f"got {list(table.shape)}. Give a single row as [1, {num_classes}]."
        )
    return table


def inspect(audit: Audit, table: Tensor, name: str) -> None:
    """Note the faults of `table`, and raise them at once where that costs no waiting."""
    audit.scores(table)
    if audit.rows < (SCORES_TO_JUDGE if table.shape[1] == 1 else ROWS_TO_JUDGE):
        audit.marks[LOWEST].fill_(math.inf)
    if table.is_cpu:
        raise_faults_once(audit, name)


def raise_faults_once(audit: Audit, name: str) -> None:
    """Raise the first fault since the last call, so that the stream can go on afterwards."""
    try:
        audit.raise_faults(name)
    except ValueError:
        audit.marks[[NOT_FINITE, NOT_PROBABILITY]] = math.inf
        raise
