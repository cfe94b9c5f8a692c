"""Turn users' arrays into checked tensors."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .audit import Audit
from .numerics import at_least_float32, result_dtype, row_softmax

Array: TypeAlias = Tensor | np.ndarray | Sequence[Any]

INPUTS = ("logits", "probabilities", "features")
IMPOSSIBLE = -1e4  # stands for the logarithm of an exact zero


def check_choice(value: object, name: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def as_tensor(values: Array, name: str, device: torch.device | None = None) -> Tensor:
    """`values` as a tensor without gradients. Lists of floats keep float64."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            if array.dtype == object and array.ndim:  # as from pandas' nullable types
                array = array.astype(float)
            # torch takes no read-only, reversed or byte-swapped memory.
            values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} must be a tensor, an array or a rectangular list of numbers. "
                "Give classes by their index, and leave no value missing."
            ) from error
    if values.is_complex():
        raise ValueError(f"{name} must hold real numbers; got {values.dtype}")
    if device is not None and values.dtype == torch.float64:
        values = values.to(result_dtype(device))
    return values.detach().to(device)


def as_table(values: Array, name: str, device: torch.device | None = None) -> Tensor:
    """`values` as [rows, columns], where [rows] counts as one column."""
    table = as_tensor(values, name, device)
    if table.ndim not in (1, 2) or (table.ndim == 2 and table.shape[1] == 0):
        raise ValueError(
            f"{name} must have shape [rows, classes], or [rows] for two classes; "
            f"got {list(table.shape)}. Move the classes last and flatten the rest."
        )
    return table[:, None] if table.ndim == 1 else table


def both_columns(table: Tensor, inputs: str) -> Tensor:
    """One score a row is the second class's; add the first's."""
    if table.shape[1] > 1 or inputs == "features":
        return table
    if inputs == "probabilities":
        return torch.cat([1 - table, table], 1)
    return torch.cat([-table, table], 1).clamp(max=0)  # an infinite logit stays meaningful


def as_scores(
    values: Array, name: str, inputs: str = "logits", device: torch.device | None = None
) -> Tensor:
    """Scores [rows, classes] in float32 or float64. Only shapes are checked: no host sync."""
    check_choice(inputs, "inputs", INPUTS)
    return both_columns(at_least_float32(as_table(values, name, device)), inputs)


def normalised_logs(scores: Tensor, inputs: str) -> Tensor:
    """Finite log-probabilities of scores [rows, classes]; a bad row stays NaN."""
    logits = scores.log() if inputs == "probabilities" else scores
    return row_softmax(logits, log=True).clamp(min=IMPOSSIBLE)


def log_probabilities(
    values: Array, name: str, inputs: str = "logits", device: torch.device | None = None
) -> Tensor:
    """Finite log-probabilities [rows, classes], after checking every value."""
    check_choice(inputs, "inputs", INPUTS[:2])
    table = at_least_float32(as_table(values, name, device))
    audit = Audit(inputs, table.device)
    if len(table):
        audit.scores(table)
    audit.raise_faults(name)
    return normalised_logs(both_columns(table, inputs), inputs)


def as_column(values: Array, name: str, rows: int, device: torch.device | None) -> Tensor:
    """One value for each of `rows` rows, as [rows]."""
    column = as_tensor(values, name, device)
    if column.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{name} must hold one value for each of the {rows} rows of scores; "
            f"got shape {list(column.shape)}"
            + (". Turn one-hot labels into indices with argmax." if column.ndim == 2 else "")
        )
    return column.reshape(rows)


def as_labels(
    values: Array, name: str, rows: int, num_classes: int, device: torch.device | None = None
) -> Tensor:
    """Checked class indices, int64 [rows]."""
    labels = as_column(values, name, rows, device)
    audit = Audit("logits", labels.device)
    if rows:
        labels = audit.labels(labels, num_classes)
    audit.raise_faults(name, num_classes)
    return labels.long()


def in_columns_of(reference: Any, table: Any) -> Any:
    """Two data frames with the same column names are matched by name, not by place."""
    names, theirs = (list(getattr(frame, "columns", ())) for frame in (reference, table))
    return table[names] if names != theirs and set(names) == set(theirs) else table


def _in_class_order(shares: Any, name: str) -> Any:
    """A pandas Series, such as `value_counts()`, names the class of each share in its index."""
    if not hasattr(shares, "sort_index") or shares.index.is_monotonic_increasing:
        return shares
    if set(shares.index) != set(range(len(shares))):
        raise ValueError(
            f"{name} is a Series whose index is not the class indices. Put it in the order of the "
            "score columns, and pass its .to_numpy()."
        )
    return shares.sort_index()


def as_prior(
    values: Array, name: str, num_classes: int, device: torch.device | None = None
) -> Tensor:
    """A class mix [classes] that sums to 1, from shares or counts."""
    prior = as_tensor(_in_class_order(values, name), name, device)
    prior = prior.to(result_dtype(prior.device))
    if prior.shape != (num_classes,):
        raise ValueError(
            f"{name} must hold one share for each of the {num_classes} classes; "
            f"got shape {list(prior.shape)}"
        )
    total = prior.sum()
    if not (0 < float(total) < math.inf and float(prior.min()) >= 0):
        raise ValueError(f"{name} must be finite, not negative and not all zero; got {prior}")
    return prior / total
