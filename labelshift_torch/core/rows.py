"""Rows of scores in bounded memory, for the methods that need more than sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .counts import class_counts
from .inputs import IMPOSSIBLE
from .numerics import exp_in_place, stacked_rows

DENSE_CLASSES = 256  # past this, a row keeps only its top scores
TOP_SCORES = 32
JOINED = 12  # parts of a sample that become one


def _largest(table: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row, sooner: the largest values lie in the groups with the largest maxima."""
    width, size = table.shape[1], math.isqrt(table.shape[1] // count)
    if size < 3:
        return table.topk(count, sorted=False)
    groups = width // size
    maxima = table[:, : groups * size].unflatten(1, (size, groups)).amax(1)
    columns = torch.arange(width, device=table.device)
    members = maxima.topk(count, sorted=False).indices[:, None] + columns[:size, None] * groups
    columns = torch.cat([members.flatten(1), columns[groups * size :].expand(len(table), -1)], 1)
    best, places = table.gather(1, columns).topk(count, sorted=False)
    return best, columns.gather(1, places)


def _at(table: Tensor, index: Tensor | slice) -> Tensor:
    """`table[index]` in the same layout, in under half the time."""
    if isinstance(index, slice):
        return table[index]
    index = index.to(table.device)
    if table.ndim == 2 and table.stride(0) < table.stride(1):
        return table.mT.index_select(1, index).mT
    return table.index_select(0, index)


@dataclass(frozen=True)
class Rows:
    """A matrix [n, K] of log-probabilities (or features), whole or only each row's top-k scores.

    Then `classes` [n, m] names the first m columns of `values` [n, m + 1], and the last column
    is the one level that all other classes share. That is again a classifier's output, the same on
    source and target, so label shift still holds for it. A *table* is any tensor in this layout.
    """

    values: Tensor
    num_classes: int
    classes: Tensor | None = None
    labels: Tensor | None = None

    @classmethod
    def of(cls, log_probs: Tensor, top: int | None, labels: Tensor | None = None) -> "Rows":
        width = log_probs.shape[1]
        if top is None or top >= width - 1:
            return cls(log_probs, width, None, labels)
        best, classes = _largest(log_probs, top)
        least = best.amin(1, keepdim=True)
        rest = exp_in_place((log_probs - least).scatter_(1, classes, -math.inf)).mean(1, True)
        level = (least + (rest * width / (width - top)).log()).clamp(min=IMPOSSIBLE)
        return cls(torch.cat([best, level], 1), width, classes.int(), labels)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        if isinstance(index, Tensor) and index.dtype == torch.bool:
            index = index.nonzero()[:, 0]
        classes, labels = (
            None if p is None else _at(p, index) for p in (self.classes, self.labels)
        )
        return Rows(_at(self.values, index), self.num_classes, classes, labels)

    @property
    def top(self) -> int | None:
        return None if self.classes is None else self.classes.shape[1]

    @cached_property
    def _flat_classes(self) -> Tensor:
        assert self.classes is not None
        return self.classes.reshape(-1)

    def label_counts(self) -> Tensor:
        """Rows of each class, float64 [K]."""
        assert self.labels is not None
        return class_counts(self.labels, self.num_classes)

    def dense(self, table: Tensor | None = None) -> Tensor:
        """A table (by default the values) as [n, K]."""
        table = self.values if table is None else table
        if self.classes is None:
            return table
        level = table[:, -1:].expand(-1, self.num_classes)
        return level.scatter(1, self.classes.long(), table[:, :-1])

    def spread(self, vector: Tensor) -> Tensor:
        """`vector` [K] laid out like a table; the last column sums all unlisted classes."""
        if self.classes is None:
            return vector
        listed = vector.index_select(0, self._flat_classes).view(self.classes.shape)
        rest = (vector.sum() - listed.sum(1, keepdim=True)).maximum(vector.min())
        return torch.cat([listed, rest], 1)

    def times(self, table: Tensor, vector: Tensor) -> Tensor:
        """The matrix that `table` stands for, times `vector` [K]: [n]."""
        if self.classes is None:
            return table @ vector
        return torch.linalg.vecdot(table, self.spread(vector))

    def column_sums(self, table: Tensor, weights: Tensor) -> Tensor:
        """`weights` [n] times the matrix that `table` stands for: [K]."""
        if self.classes is None:
            return weights @ table
        excess = (table[:, :-1] - table[:, -1:]).mul_(weights[:, None])
        sums = (weights @ table[:, -1]).repeat(self.num_classes)
        return sums.index_add_(0, self._flat_classes, excess.view(-1))

    def at_labels(self, table: Tensor) -> Tensor:
        """Each row's entry for its own label: [n]."""
        assert self.labels is not None
        column = self.labels
        if self.classes is not None:
            listed, column = (self.classes == self.labels[:, None]).max(1)
            column = column.where(listed, self.classes.shape[1])
        return table.gather(1, column[:, None])[:, 0]


def joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]

    def join(name: str) -> Tensor | None:
        columns = [getattr(part, name) for part in parts]
        return None if columns[0] is None else torch.cat(columns)

    values = stacked_rows([part.values for part in parts])
    return Rows(values, parts[0].num_classes, join("classes"), join("labels"))


class RowSample:
    """Every row up to `capacity`, and past it a uniform sample: the rows with the lowest keys."""

    def __init__(self, capacity: int, seed: int) -> None:
        self.capacity = capacity
        self.seed = seed
        self.seen = 0
        self.highest_key = math.inf  # known once a sample on a CPU has had to drop rows
        self._held = 0
        self._parts: list[Rows] = []
        self._keys: list[Tensor] = []

    def add(self, rows: Rows, mask: Tensor | None) -> None:
        self.add_keyed(rows, self._next_keys(len(rows), rows.values.device, mask), len(rows))

    def add_lazily(self, count: int, mask: Tensor | None, make: Callable[[Tensor], Rows]) -> None:
        """`add` for a full sample on a CPU: `make` gives only those rows that can still enter."""
        keys = self._next_keys(count, torch.device("cpu"), mask)
        entering = (keys <= self.highest_key).nonzero()[:, 0]
        self.add_keyed(make(entering), keys[entering], count)

    def _next_keys(self, count: int, device: torch.device, mask: Tensor | None) -> Tensor:
        generator = torch.Generator(device).manual_seed(hash((self.seed, self.seen)) % 2**32)
        keys = torch.rand(count, generator=generator, device=device)
        return keys if mask is None else keys.where(mask, math.inf)

    def add_keyed(self, rows: Rows, keys: Tensor, seen: int) -> None:
        self._parts.append(rows)
        self._keys.append(keys)
        self._held += len(rows)
        self.seen += seen
        if self._held > 1.5 * self.capacity:
            self.keyed()
        # Many small parts, kept between a model's large outputs, would pin gigabytes of freed heap.
        while len(self._keys) >= JOINED and len(self._keys[-JOINED]) <= 2 * len(self._keys[-1]):
            self._parts[-JOINED:] = [joined(self._parts[-JOINED:])]
            self._keys[-JOINED:] = [torch.cat(self._keys[-JOINED:])]

    def keyed(self) -> tuple[Rows, Tensor] | None:
        """The sample and its keys, masked rows still among them. No host synchronisation."""
        if not self._parts:
            return None
        rows, keys = joined(self._parts), torch.cat(self._keys)
        self._parts = []
        if len(rows) > self.capacity:
            keys, kept = keys.topk(self.capacity, largest=False, sorted=False)
            rows = rows[kept]
            if keys.is_cpu:
                self.highest_key = float(keys.max())
        self._parts, self._keys, self._held = [rows], [keys], len(rows)
        return rows, keys

    def rows(self) -> Rows | None:
        keyed = self.keyed()
        if keyed is None:
            return None
        rows, counted = keyed[0], keyed[1].isfinite()
        return rows if counted.all() else rows[counted]
