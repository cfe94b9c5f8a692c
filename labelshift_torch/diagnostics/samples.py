"""Random parts of checked rows."""

import torch
from torch import Tensor

from ..core.randomness import drawn
from ..core.rows import Rows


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
