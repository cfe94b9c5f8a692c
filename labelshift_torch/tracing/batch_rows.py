"""Counting, choosing and joining the rows of nested batches."""

from typing import Any

import torch
from torch import Tensor

from .nested import children, rebuilt, tensors


def batch_rows(batch: Any) -> int:
    return next((len(part) for part in tensors(batch).values() if part.ndim), 1)


def _is_column(part: Any) -> bool:
    """Such as the ids or texts that a loader collates into a list."""
    return isinstance(part, (list, tuple)) and all(isinstance(v, (str, int, float)) for v in part)


def is_table(part: Any, rows: int) -> bool:
    """Whether all its parts have one entry for each row. A graph's do not."""
    if isinstance(part, Tensor):
        return part.layout == torch.strided and part.shape[:1] == (rows,)
    if _is_column(part):
        return len(part) == rows
    is_plain = isinstance(part, (list, tuple)) or hasattr(part, "items")
    return is_plain and all(is_table(child, rows) for child in children(part).values())


def rows_of(part: Any, chosen: Tensor) -> Any:
    if isinstance(part, Tensor):
        return part[chosen]
    if _is_column(part):
        return [part[index] for index in chosen.tolist()]
    return rebuilt(part, {key: rows_of(child, chosen) for key, child in children(part).items()})


def joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    if _is_column(parts[0]):
        return [value for part in parts for value in part]
    columns = [children(part) for part in parts]
    return rebuilt(parts[0], {key: joined([own[key] for own in columns]) for key in columns[0]})
