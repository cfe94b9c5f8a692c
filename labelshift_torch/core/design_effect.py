"""Kish's design effect: how many tokens or pixels of one example are worth one independent row."""

import torch
from torch import Tensor

from .inputs import both_columns
from .numerics import piece_rows, working_device


def example_moments(scores: Tensor, labels: Tensor | None, mask: Tensor, inputs: str) -> Tensor:
    """Sums over examples [2, 7, K] of scores [n, T, K], which add up over batches.

    The first part is of each column over all rows. The second is of each class's own score over
    its rows, whose scatter is the noise of the confusion matrix; it needs `labels` [n, T].
    """
    device, parts = working_device(scores.device), []
    step = piece_rows(scores.shape[1] * scores.shape[2], device)
    for start in range(0, len(scores), step):
        chunk, counted = scores[start : start + step].to(device), mask[start : start + step]
        values = both_columns(chunk.flatten(0, 1).double(), inputs).unflatten(0, counted.shape)
        counted = counted.to(device)
        values = (values.softmax(2) if inputs == "logits" else values).where(counted[..., None], 0)
        sums = values.sum(1)
        sizes = counted.sum(1, True).to(sums).expand_as(sums)
        by_class = sums.new_zeros(3, *sums.shape)
        if labels is not None and inputs != "features":
            places = labels[start : start + step].to(device).long().clamp(0, sums.shape[1] - 1)
            own = values.gather(2, places[..., None])[..., 0]
            addends = torch.stack([counted.to(own), own, own.square()])
            by_class.scatter_add_(2, places.expand_as(addends), addends)
        parts.append(torch.stack([_sums(sizes, sums, values.square().sum(1)), _sums(*by_class)]))
    return torch.stack(parts).sum(0)


def _sums(sizes: Tensor, sums: Tensor, squares: Tensor) -> Tensor:
    terms = [sizes.sign(), sizes, sums, squares, sizes * sizes, sizes * sums, sums * sums]
    return torch.stack(terms).sum(1)


def design_effect(moments: Tensor) -> float:
    """The variance of the examples' sums over that of independent rows: the larger of the parts'.

    It is at least 1, and at most what rows that merely repeat within an example would give.
    """
    examples, rows, total, squares, size_squares, products, sum_squares = moments.unbind(1)
    mean = total / rows.clamp(min=1)
    within = squares - mean * total
    between = sum_squares - 2 * mean * products + mean**2 * size_squares
    # One example alone shows no scatter, so nothing says that its rows are worth more than one.
    between = (between * examples / (examples - 1)).where(examples > 1, within * rows)
    ratios = between.sum(1) / (within.sum(1) + 1e-9 * rows.sum(1) + 1e-300)
    most = size_squares[0, 0] / rows[0, 0].clamp(min=1)
    return max(1.0, float(ratios.max().minimum(most)))
