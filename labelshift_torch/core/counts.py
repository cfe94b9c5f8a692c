"""Count classes."""

import torch
from torch import Tensor

from .numerics import working_device


def class_counts(labels: Tensor, num_classes: int, weights: Tensor | None = None) -> Tensor:
    """The rows of each class, or the sum of their `weights`, as float64 [K].

    `labels` and `weights` have any one shape, and labels outside 0..K − 1 are not counted. Unlike
    `bincount`, this never waits for a CUDA device. Where a device has no float64, it uses the CPU.
    """
    labels = labels.reshape(-1).to(working_device(labels.device)).long()
    counts = labels.new_zeros(num_classes + 2, dtype=torch.float64)
    if weights is None:
        weights = counts.new_ones(()).expand(len(labels))
    amounts = weights.reshape(-1).to(counts.device).double()
    return counts.index_add_(0, labels.clamp(-1, num_classes) + 1, amounts)[1:-1]
