"""A bounded random sample of batches that can only be read in their own order."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..tracing.nested import children, copied, rebuilt, tensors
from .loaders import batch_rows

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
        draws = rows if _is_table(batch, rows) else 1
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
            batch = copied(batch, clone=True) if is_whole else _rows_of(batch, chosen)
            self._kept.append((batch, keys[chosen]))
            self._rows += len(chosen)
            self._bytes += sum(part.numel() * part.itemsize for part in tensors(batch).values())

    def batches(self) -> list[Any]:
        """In random order, and joined into full batches where their shapes agree."""
        alike: dict[Any, list[Any]] = {}
        for index, (batch, keys) in enumerate(self._kept):
            shapes = tuple((path, t.shape[1:], t.dtype) for path, t in tensors(batch).items())
            alike.setdefault(shapes if _is_table(batch, len(keys)) else index, []).append(batch)
        found = []
        for shapes, batches in alike.items():
            if isinstance(shapes, int):
                found += batches
                continue
            joined = _joined(batches)
            order = self._random.sample(range(batch_rows(joined)), batch_rows(joined))
            parts = torch.tensor(order, device="cpu").split(self._batch_size)
            found += [_rows_of(joined, part) for part in parts]
        return self._random.sample(found, len(found))


def _is_column(part: Any) -> bool:
    """Such as the ids or texts that a loader collates into a list."""
    return isinstance(part, (list, tuple)) and all(isinstance(v, (str, int, float)) for v in part)


def _is_table(part: Any, rows: int) -> bool:
    """Whether all its parts have one entry for each row. A graph's do not."""
    if isinstance(part, Tensor):
        return part.layout == torch.strided and part.shape[:1] == (rows,)
    if _is_column(part):
        return len(part) == rows
    is_plain = isinstance(part, (list, tuple)) or hasattr(part, "items")
    return is_plain and all(_is_table(child, rows) for child in children(part).values())


def _rows_of(part: Any, chosen: Tensor) -> Any:
    if isinstance(part, Tensor):
        return part[chosen]
    if _is_column(part):
        return [part[index] for index in chosen.tolist()]
    return rebuilt(part, {key: _rows_of(child, chosen) for key, child in children(part).items()})


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    if _is_column(parts[0]):
        return [value for part in parts for value in part]
    columns = [children(part) for part in parts]
    return rebuilt(parts[0], {key: _joined([own[key] for own in columns]) for key in columns[0]})
