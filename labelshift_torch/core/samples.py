"""Random parts of checked rows."""

import torch
from torch import Tensor

from .randomness import drawn
from .rows import Rows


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


def evenly(source: Rows, limit: int, seed: int) -> Rows:
    """About `limit` random rows, with the large classes thinned first."""
    if len(source) <= limit or source.labels is None:
        return source
    counts, order = source.label_counts(), random_order(len(source), seed, source.values.device)
    sizes = counts.sort().values
    most = ((limit - sizes.cumsum(0) + sizes) / torch.ones_like(sizes).cumsum(0).flip(0)).max()
    labels, places = source.labels[order].sort(stable=True)
    rank = torch.arange(len(source), device=labels.device) - (counts.cumsum(0) - counts)[labels]
    return source[order[places[rank < most]]]
