"""Batches cut from tensors that are already on the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .datasets import Data

EVALUATION_BATCH = 500


class Batches:
    """A loader over some rows of a `Data`. It yields `(x, y)`, or `x` alone unless `labelled`.

    `shuffle` draws a new order for each pass. `augment` shifts and mirrors images at random.
    """

    def __init__(
        self,
        data: Data,
        rows: np.ndarray,
        device: torch.device | str = "cpu",
        batch_size: int = EVALUATION_BATCH,
        *,
        shuffle: bool = False,
        augment: bool = False,
        labelled: bool = True,
    ) -> None:
        if augment and data.inputs.ndim != 4:
            raise ValueError("augment needs images of shape [channels, height, width]")
        self.inputs = torch.from_numpy(np.asarray(data.inputs[rows])).to(device)
        self.labels = (
            torch.from_numpy(np.asarray(data.labels[rows])).to(device) if labelled else None
        )
        self.moments = [
            torch.tensor(m, device=device) for m in (data.mean, data.std) if m is not None
        ]
        self.batch_size, self.shuffle, self.augment = batch_size, shuffle, augment

    def __len__(self) -> int:
        full, rest = divmod(len(self.inputs), self.batch_size)
        # Batch normalisation cannot train on one row, so a shuffled pass drops a lone last one.
        return max(1, full + (rest > int(self.shuffle)))

    def __iter__(self) -> Iterator[Any]:
        order = (torch.randperm if self.shuffle else torch.arange)(
            len(self.inputs), device=self.inputs.device
        )
        for rows in order.split(self.batch_size)[: len(self)]:
            x = self.inputs.index_select(0, rows)
            if self.augment:
                x = _shift_and_mirror(x)
            if self.moments:
                x = x.float().sub_(self.moments[0]).div_(self.moments[1])
            yield x if self.labels is None else (x, self.labels[rows])


def _shift_and_mirror(images: Tensor) -> Tensor:
    """Move each image by up to an eighth of its side, and mirror half of them, with two gathers."""
    count, device = len(images), images.device
    for dim in (2, 3):
        side = images.shape[dim]
        offsets = torch.randint(-(side // 8), side // 8 + 1, (count, 1), device=device)
        index = (torch.arange(side, device=device) + offsets).clamp(0, side - 1)
        if dim == 3:
            index = torch.where(torch.rand(count, 1, device=device) < 0.5, index.flip(1), index)
        shape = (count, 1, side, 1) if dim == 2 else (count, 1, 1, side)
        images = images.gather(dim, index.view(shape).expand_as(images))
    return images
