"""Turn users' arrays into checked tensors."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .audit import Audit, BadRowError
from .classes import IGNORED, Classes
from .numerics import at_least_float32, piece_rows, result_dtype, row_softmax

Array: TypeAlias = Tensor | np.ndarray | Sequence[Any] | Mapping[Any, Any]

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
                "Leave out columns of text, and leave no value missing."
            ) from error
    elif type(values) is not Tensor and not torch.compiler.is_compiling():
        values = values.as_subclass(Tensor)  # such as MONAI's, which change what operations do
    if values.is_complex():
        raise ValueError(f"{name} must hold real numbers; got {values.dtype}")
    if device is not None and values.dtype == torch.float64:
        values = values.to(result_dtype(device))
    return values.detach().to(device)


def shape_of(values: Array, name: str) -> tuple[int, ...]:
    return tuple(values.shape if hasattr(values, "shape") else as_tensor(values, name).shape)


def score_width(values: Array, name: str) -> int:
    """How many classes such scores are for."""
    shape = shape_of(values, name)
    return max(2, shape[-1]) if len(shape) > 1 else 2


def as_shaped(
    values: Array, name: str, classes: Classes | None = None, device: torch.device | None = None
) -> Tensor:
    """Scores [rows, ..., columns] in the order of `classes`, where [rows] counts as one column."""
    order = classes and classes.column_order(values, name)
    scores = as_tensor(values, name, device)
    if scores.ndim == 0 or (scores.ndim > 1 and scores.shape[-1] == 0):
        raise ValueError(
            f"{name} must have shape [rows, classes], [rows] for two classes, or "
            f"[rows, ..., classes] for tokens or pixels; got {list(scores.shape)}"
        )
    given = list(scores.shape)
    if scores.ndim == 1:
        scores = scores[:, None] if len(scores) or not classes else scores.view(0, classes.count)
    if (
        classes
        and not classes.features
        and len(scores)
        and max(2, scores.shape[-1]) != classes.count
    ):
        raise ValueError(
            f"{name} must have shape [rows, {classes.count}], with one column for each of the "
            f"{classes.count} classes; got {scores.shape[-1]}, in shape {given}. "
            f"Put the classes last, and give a single row as [1, {classes.count}]. Source and "
            "target both must come from one classifier."
        )
    return scores[:, order] if order else scores


def both_columns(table: Tensor, inputs: str) -> Tensor:
    """One score a row is the second class's; add the first's."""
    if inputs == "probabilities":  # which may be rounded past 0 or 1
        return (table if table.shape[1] > 1 else torch.cat([1 - table, table], 1)).clamp(min=0)
    if table.shape[1] > 1 or inputs == "features":
        return table
    return torch.cat([-table, table], 1).clamp(max=0)  # an infinite logit stays meaningful


def as_scores(
    values: Array, name: str, inputs: str = "logits", device: torch.device | None = None
) -> Tensor:
    """Scores [rows, classes] in float32 or float64. Only shapes are checked: no host sync."""
    check_choice(inputs, "inputs", INPUTS)
    return both_columns(
        at_least_float32(as_shaped(values, name, None, device).flatten(0, -2)), inputs
    )


def normalised_logs(scores: Tensor, inputs: str) -> Tensor:
    """Finite log-probabilities of scores [rows, classes]; a bad row stays NaN."""
    logits = scores.log() if inputs == "probabilities" else scores
    return row_softmax(logits, log=True).clamp(min=IMPOSSIBLE)


def logs_of(table: Tensor, inputs: str) -> Tensor:
    """`normalised_logs` of scores as users give them: in any precision, or as one column."""
    return normalised_logs(both_columns(at_least_float32(table), inputs), inputs)


def check_scores(table: Tensor, name: str, inputs: str) -> None:
    """Raises for the first bad row of class scores [rows, columns]."""
    check_choice(inputs, "inputs", INPUTS[:2])
    audit = Audit(inputs, table.device)
    for chunk in table.split(8 * piece_rows(table.shape[1], table.device)) if len(table) else ():
        audit.scores(at_least_float32(chunk))
    audit.raise_faults(name)


def as_column(
    values: Array, name: str, shape: Sequence[int], device: torch.device | None
) -> Tensor:
    """One value for each row of scores whose shape is [*shape, K], flattened."""
    column, rows = as_tensor(values, name, device), math.prod(shape)
    if column.shape in (tuple(shape), (*shape, 1), (rows,)):
        return column.reshape(rows)
    hint = ". For tokens or pixels, put the classes last." if len(shape) > 1 else ""
    if column.shape[:-1] == tuple(shape) and ((column == 0) | (column == 1)).all():
        if (column.sum(-1) != 1).any():
            raise BadRowError(name, None, "multi_label")
        hint = ". Turn one-hot labels into indices with argmax."
    raise ValueError(
        f"{name} must hold one value for each of the {' × '.join(map(str, shape))} rows of scores; "
        f"got shape {list(column.shape)}{hint}"
    )


class Batch(NamedTuple):
    """Rows whose shapes are checked, but not yet their values."""

    scores: Tensor  # [n, K], or [n, 1] for two classes
    labels: Tensor | None
    mask: Tensor | None


def counted_rows(scores: Tensor, labels: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """`mask`, less what Hugging Face pads with -100: labels, and whole rows of token scores."""
    keep = [] if mask is None else [mask.bool()]
    if labels is not None and labels.is_signed():
        wanted = labels != IGNORED
        keep += [] if wanted.is_cpu and wanted.all() else [wanted]
    if scores.ndim > 2:
        keep.append(((scores[..., 0] != IGNORED) | (scores.amax(-1) != IGNORED)).flatten())
    return reduce(torch.logical_and, keep) if keep else None


def as_labels(
    values: Array, name: str, rows: int, num_classes: int, device: torch.device | None = None
) -> Tensor:
    """Checked class indices, int64 [rows]."""
    labels = as_column(values, name, (rows,), device)
    audit = Audit("logits", labels.device)
    if rows:
        labels = audit.labels(labels, num_classes)
    audit.raise_faults(name, num_classes)
    return labels.long()


def as_prior(
    values: Array, name: str, classes: Classes | int, device: torch.device | None = None
) -> Tensor:
    """A class mix [classes] that sums to 1, from shares or counts, by name if they have names."""
    classes = classes if isinstance(classes, Classes) else Classes(classes)
    prior = as_tensor(classes.in_order(values, name), name, device)
    prior = prior.to(result_dtype(prior.device))
    if prior.shape != (classes.count,):
        raise ValueError(
            f"{name} must hold one share for each of the {classes.count} classes; "
            f"got shape {list(prior.shape)}"
        )
    total = prior.sum()
    if not (0 < float(total) < math.inf and float(prior.min()) >= 0):
        raise ValueError(f"{name} must be finite, not negative and not all zero; got {prior}")
    return prior / total
