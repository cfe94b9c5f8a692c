"""A bounded random sample of batches that can only be read in their own order."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..tracing.batch_rows import batch_rows, is_table, joined, rows_of
from ..tracing.nested import copied, tensors

MOST_BYTES = 2**28


class BatchSample:
    """Keeps single rows where a batch can be taken apart, as the batches may be sorted by class."""

    def __init__(self, rows: float, seed: int) -> None:
        self._limit, self._random = rows, random.Random(seed)
        self._kept: list[tuple[Any, Tensor]] = []  # with a random key for each row
        self._share, self._batch_size = 1.0, 1
        self._rows = self._bytes = 0

    def passing(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            self.add(batch)
            yield batch

    def add(self, batch: Any) -> None:
        rows = batch_rows(batch)
        draws = rows if is_table(batch, rows) else 1
        keys = torch.tensor([self._random.random() for _ in range(draws)], device="cpu")
        self._batch_size = max(self._batch_size, rows)
        self._keep(batch, keys.expand(rows))
        while len(self._kept) > 1 and (self._rows > self._limit or self._bytes > MOST_BYTES):
            kept, self._kept, self._rows, self._bytes = self._kept, [], 0, 0
            second_lowest = sorted(float(part[1].min()) for part in kept)[1]
            self._share = max(0.8 * self._share, second_lowest)  # so that one batch stays
            while kept:
                self._keep(*kept.pop())

    def _keep(self, batch: Any, keys: Tensor) -> None:
        chosen = (keys < self._share).nonzero()[:, 0]
        if len(chosen):
            is_whole = len(chosen) == len(keys)
            batch = copied(batch, clone=True) if is_whole else rows_of(batch, chosen)
            self._kept.append((batch, keys[chosen]))
            self._rows += len(chosen)
            self._bytes += sum(part.numel() * part.itemsize for part in tensors(batch).values())

    def batches(self) -> list[Any]:
        """In random order, and joined into full batches where their shapes agree."""
        alike: dict[Any, list[Any]] = {}
        for index, (batch, keys) in enumerate(self._kept):
            shapes = tuple((path, t.shape[1:], t.dtype) for path, t in tensors(batch).items())
            alike.setdefault(shapes if is_table(batch, len(keys)) else index, []).append(batch)
        found = []
        for shapes, batches in alike.items():
            if isinstance(shapes, int):
                found += batches
                continue
            whole = joined(batches)
            order = self._random.sample(range(batch_rows(whole)), batch_rows(whole))
            parts = torch.tensor(order, device="cpu").split(self._batch_size)
            found += [rows_of(whole, part) for part in parts]
        return self._random.sample(found, len(found))


def thinned(batch: Any, share: float, seed: int) -> Any:
    """A random `share` of the batch's rows, and at least one; all if it cannot be taken apart."""
    rows, draws = batch_rows(batch), random.Random(seed)
    if not is_table(batch, rows) or not rows:
        return batch
    chosen = draws.sample(range(rows), max(1, int(rows * share + draws.random())))
    return rows_of(batch, torch.tensor(chosen, device="cpu"))
