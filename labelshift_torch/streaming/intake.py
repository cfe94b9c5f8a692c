"""Check a stream's batches without waiting for the device."""

import math

import torch
from torch import Tensor

from ..core.audit import LOWEST, NOT_FINITE, NOT_PROBABILITY, Audit
from ..core.classes import Classes
from ..core.inputs import Array, as_shaped, shape_of
from ..core.numerics import at_least_float32

# Fewer logits than these can look like probabilities by chance, above all with one score a row.
ROWS_TO_JUDGE, SCORES_TO_JUDGE = 8, 256


def as_batch(values: Array, classes: Classes, two_columns: bool, device: torch.device) -> Tensor:
    """[n, ..., K], or [n, 1] for two classes. Only the shape is checked.

    Where validation rows came in `two_columns`, two bare numbers could be one row or two.
    """
    if two_columns and shape_of(values, "logits") == (2,):
        raise ValueError("logits of shape [2] are ambiguous: give one row as [1, 2], two as [2, 1]")
    return at_least_float32(as_shaped(values, "logits", classes, device))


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
