"""The unlabelled target, in whatever form it was given, as this rank's batches."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from ..core.inputs import as_tensor
from ..tracing.batch_rows import batch_rows
from ..tracing.internals import loader_over, unwrapped_loader
from ..tracing.isolation import own_randomness
from ..tracing.nested import copied, is_label_name, tensors
from .loaders import (
    IndexBatches,
    batch_limit,
    batched,
    batches_of,
    index_batches,
    is_indexed,
    length,
    own_share,
    present,
    random_part,
    row_indices,
    row_sampler,
    separate_loaders,
    shuffled,
    unpadded_rows,
)
from .ranks import Ranks
from .sampling import BatchSample, thinned

BATCH_ROWS = 64  # for a target that does not come in batches
KEPT_ROWS = 5000  # of an iterator, in case it has to be read again


def check_target(target: Any, name: str = "target") -> None:
    readable = hasattr(target, "__iter__") or hasattr(target, "__getitem__")
    if target is not None and (isinstance(target, str) or not readable):
        raise ValueError(
            f"{name} must be a loader or other iterable of batches, a Dataset, or a tensor of "
            f"rows; got {type(target).__name__}"
        )


def checked_labelled_target(rows: Any) -> Any:
    """They are few and are read in every pass, so an iterator's batches are kept."""
    check_target(rows, "labelled_target")
    return [copied(batch, clone=True) for batch in rows] if isinstance(rows, Iterator) else rows


class Target:
    def __init__(
        self,
        source: Any,
        ranks: Ranks,
        seed: int,
        max_rows: int | None = None,
        limit: int | float | None = None,
        like: Any = None,
        labels: Any = None,
    ) -> None:
        """`limit` is a number or share of each loader's batches; `like` is validation's loader.

        `labels` has one for each row in order, with -1 where it is not known.
        """
        self.labels, self._kept = labels, BatchSample(KEPT_ROWS, seed)
        self._share = 1.0  # of each batch's rows that are read
        self._ranks, self._seed, self._max_rows, self._limit = ranks, seed, max_rows, limit
        with own_randomness(seed, torch.device("cpu")):
            self._loaders = [_as_loader(part, like) for part in separate_loaders(source)]
            self._groups = [
                index_batches(part, batch_limit(part, limit)) if is_indexed(part) else None
                for part in self._loaders
            ]
        self.is_one_shot = any(isinstance(loader, Iterator) for loader in self._loaders)
        self._rows = self._sample()

    def _sample(self) -> int | None:
        """Cut every loader to the same random fraction. Returns the rows before, if known."""
        rows = 0
        for loader, groups in zip(self._loaders, self._groups, strict=True):
            if groups is None and not isinstance(loader, list):
                return None
            sizes: Any = map(batch_rows, loader) if groups is None else map(length, groups)
            sizes = [len(groups.indices)] if isinstance(groups, IndexBatches) and groups else sizes
            rows += sum(size or 1 for size in sizes) * (
                self._ranks.count if unpadded_rows(loader) else 1
            )
        fraction = (self._max_rows or rows) / max(rows, 1)
        for index, (loader, groups) in enumerate(zip(self._loaders, self._groups, strict=True)):
            if fraction >= 1:
                break
            by_row = (
                groups is not None
                and loader.batch_sampler is not None
                and row_sampler(loader) is not None
            )
            units = loader if groups is None else row_indices(groups) if by_row else groups
            units = random_part(units, max(1, round(fraction * len(units))), self._seed)
            if groups is None:
                self._loaders[index] = list(units)
            else:
                self._groups[index] = batched(loader, units) if by_row else units
        return rows

    def part(self, rows: int) -> "Target":
        """About `rows` random rows in random order, as the data may be sorted. A collective."""
        part = copy.copy(self)
        part.labels, part._max_rows, part._groups = None, rows, list(self._groups)
        if None not in self._groups:
            part._sample()
            part._groups = [
                shuffled(loader, groups, self._seed)
                for loader, groups in zip(self._loaders, part._groups, strict=True)
            ]
            return part
        sample = BatchSample(rows / self._ranks.count, self._seed)
        with own_randomness(self._seed, torch.device("cpu")):
            for batch in self._kept.batches() if self.is_one_shot else self.batches():
                sample.add(batch)
        return Target(sample.batches(), Ranks(together=False), self._seed)

    def again(self, rows: int) -> "Target | None":
        """For a second pass: about `rows` random ones where that is cheap, and its labels too."""
        if self.labels is not None:
            return None if self.is_one_shot else self
        if self.is_one_shot or None not in self._groups:
            return self.part(rows)
        part = copy.copy(self)
        part._share = rows / min(self._rows or rows, self._max_rows or float("inf"))
        return part

    def batches(self) -> Iterator[Any]:
        """A collective. Of a stream, `max_rows` takes the first batches."""
        return self._kept.passing(self._batches()) if self.is_one_shot else self._batches()

    def _batches(self) -> Iterator[Any]:
        shares = [
            own_share(*pair, self._ranks) for pair in zip(self._loaders, self._groups, strict=True)
        ]
        cap = (
            None
            if self._rows is not None or not self._max_rows
            else self._max_rows / self._ranks.count
        )
        rows = 0
        for loader, share in zip(self._loaders, shares, strict=True):
            limit = batch_limit(loader, self._limit)
            for count, batch in enumerate(present(share), 1):
                yield batch if self._share >= 1 else thinned(batch, self._share, count)
                if cap is not None and (rows := rows + batch_rows(batch)) >= cap:
                    return
                if count == limit:
                    break

    def signature(self) -> list[float]:
        """Two numbers that tell this target from another, so that a saved estimate is not taken
        for the wrong one. A stream has none."""
        if self._rows is None:
            return []
        loader, groups = self._loaders[0], self._groups[0]
        with own_randomness(self._seed, torch.device("cpu")):
            first = list(
                batches_of(loader[:1] if groups is None else loader_over(loader, groups[:1]))
            )
        inputs = (
            part for path, part in tensors(first).items() if not any(map(is_label_name, path))
        )
        row = torch.atleast_1d(max(inputs, key=Tensor.dim, default=torch.zeros(())))[:1]
        return [self._rows, float(row.cpu().double().nan_to_num().abs().sum())]


class _TensorRows(Dataset):
    """A tensor's rows, fetched a batch at a time."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Tensor:
        return self._rows[index]

    __getitems__ = __getitem__


def _are_columns(source: Any) -> bool:
    """Whether this is like (X, y): arrays of one length that cannot be batches of one input."""
    return (
        isinstance(source, (tuple, list))
        and all(isinstance(part, (Tensor, np.ndarray)) and part.ndim for part in source)
        and len({len(part) for part in source}) == 1
        and len({(part.ndim, "float" in str(part.dtype)) for part in source}) > 1
    )


def _as_loader(source: Any, like: Any) -> Any:
    source = unwrapped_loader(source)
    if isinstance(source, (Tensor, np.ndarray)):
        return DataLoader(
            _TensorRows(as_tensor(source, "target")), BATCH_ROWS, collate_fn=torch.as_tensor
        )
    if _are_columns(source):
        source = TensorDataset(*(as_tensor(column, "target") for column in source))
    if isinstance(source, (list, tuple)):
        return list(source)
    if isinstance(source, Mapping) or callable(getattr(source, "keys", None)):  # one batch or graph
        return [source]
    if not isinstance(source, Dataset) and not (hasattr(source, "__getitem__") and length(source)):
        return source
    size = getattr(like, "batch_size", None) or BATCH_ROWS
    try:  # validation's collate function knows how to pad or to join graphs, but may want labels
        loader = DataLoader(source, size, collate_fn=like.collate_fn)
        if (
            is_indexed(loader)
            and like.batch_sampler is not None
            and like.collate_fn([source[0]]) is not None
        ):
            return loader
    except Exception:
        pass
    return DataLoader(source, size)
