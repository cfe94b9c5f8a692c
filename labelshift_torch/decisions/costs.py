"""Decisions of least expected cost."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.classes import Classes
from ..core.inputs import Array, as_tensor


def cost_matrix(costs: Array, classes: Classes) -> Tensor:
    """[K, choices] by true class, or [K] for the cost of missing each class."""
    if hasattr(costs, "columns"):
        costs = costs.to_dict("index")  # type: ignore[union-attr]
    if hasattr(costs, "items"):
        if len(costs) != classes.count:
            raise ValueError(f"costs must name all {classes.count} classes; got {len(costs)}")
        rows = classes.in_order(costs, "costs")
        if all(isinstance(row, Mapping) for row in rows):
            # Further choices follow the classes. A choice that a row leaves out costs nothing.
            keys = list(dict.fromkeys(key for row in rows for key in row))
            named = {key: key for key in keys if classes.knows(key)}
            if len(named) != classes.count:
                raise ValueError(f"costs must have a column for every class; got {keys!r:.200}")
            keys = classes.in_order(named, "costs") + [key for key in keys if key not in named]
            rows = [[row.get(key, 0) for key in keys] for row in rows]
        costs = rows
    matrix = as_tensor(costs, "costs").cpu().double()
    count = classes.count
    if matrix.ndim not in (1, 2) or len(matrix) != count or matrix.shape[-1] < count:
        raise ValueError(
            f"costs must have shape [{count}, {count}], with a row for each true class and a "
            f"column for each choice, or [{count}]; got {list(matrix.shape)}"
        )
    if not matrix.isfinite().all():
        raise ValueError("costs must be finite; give a forbidden choice a large cost")
    return matrix


def cheapest(log_probs: Tensor, costs: Tensor) -> Tensor:
    probs, costs = log_probs.exp(), costs.to(log_probs.dtype).to(log_probs.device)
    return torch.argmin(probs @ costs if costs.ndim == 2 else -probs * costs, -1)
