"""Reading the user's loaders without disturbing them, and splitting them between ranks."""

import copy
import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..core.randomness import drawn
from ..tracing.internals import loader_over, undistributed
from ..tracing.isolation import generators_kept
from ..tracing.nested import tensors
from .ranks import Ranks

UNSIZED_SAMPLER_ROWS = 50_000  # taken from a sampler with no length, which may never end


def is_indexed(loader: Any) -> bool:
    """Whether `loader` is a plain DataLoader whose rows can be chosen by index."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and not any(isinstance(s, Iterator) for s in (loader.sampler, loader.batch_sampler))
    )


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def batch_limit(loader: Any, limit: int | float | None) -> int | None:
    """A number or a share of the loader's batches, as a number; None for all."""
    if not isinstance(limit, float):
        return limit
    return None if limit == 1 or (size := length(loader)) is None else max(1, int(size * limit))


def is_rereadable(loader: Any) -> bool:
    """Whether `loader` surely ends, and gives its batches again after a pass of our own.

    An iterable of the user's counts if it has a length and holds its data, and nothing else.
    """
    if is_indexed(loader) or isinstance(loader, (list, tuple)):
        return length(loader) is not None
    own = vars(loader).values() if hasattr(loader, "__dict__") else ()
    data = [
        v
        for v in own
        if not isinstance(v, (int, float, str, torch.Generator, torch.device, type(None)))
    ]
    stored = (Tensor, np.ndarray, list, tuple, dict, Dataset)
    return (
        not isinstance(loader, (Iterator, DataLoader))
        and length(loader) is not None
        and bool(data)
        and all(is_indexed(v) or (isinstance(v, stored) and length(v) is not None) for v in data)
    )


def separate_loaders(source: Any) -> list[Any]:
    """The loaders in a collection of them; a list of batches is one loader."""
    if hasattr(source, "flattened"):  # a CombinedLoader
        return list(source.flattened)
    parts = list(source.values()) if isinstance(source, Mapping) else source
    if isinstance(parts, (list, tuple)) and parts and all(isinstance(p, DataLoader) for p in parts):
        return list(parts)
    return [source]


def row_sampler(loader: DataLoader) -> Any:
    """The sampler of single rows; None under a batch sampler that groups them in its own way."""
    if loader.batch_sampler is None:
        return loader.sampler
    groups: Any = loader.batch_sampler
    return groups.sampler if type(groups).__iter__ is BatchSampler.__iter__ else None


def kept_generators(loader: Any) -> AbstractContextManager[None]:
    groups = getattr(loader, "batch_sampler", None)
    sampler = undistributed(
        getattr(groups or loader, "sampler", None) if length(groups) is not None else None
    )
    owners = [
        loader,
        groups,
        sampler,
        getattr(loader, "sampler", None),
        getattr(loader, "collate_fn", None),
    ]
    while (loader := getattr(loader, "dataset", None)) is not None:
        owners.append(loader)
    return generators_kept(owners)


def batches_of(loader: Any) -> Iterator[Any]:
    """One pass that leaves the loader's random state and any pass in progress as they are."""
    with kept_generators(loader):
        if isinstance(loader, DataLoader):
            loader = loader_over(loader, None)
        elif not isinstance(loader, Iterator):
            loader = copy.copy(loader)
        yield from loader


def unpadded_rows(loader: Any) -> int | None:
    """How many of this rank's rows are real, where a distributed sampler pads the ranks."""
    sampler = row_sampler(loader) if isinstance(loader, DataLoader) else None
    if not isinstance(sampler, DistributedSampler):
        return None
    if not type(sampler).__module__.startswith(("torch.", "lightning", "pytorch_lightning")):
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


class IndexBatches(Sequence[Any]):
    """`indices` in lists of `size`, each made when it is read, as there may be many millions."""

    def __init__(self, indices: Sequence[Any], size: int) -> None:
        self.indices, self._size, self._starts = indices, size, range(0, len(indices), size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            part = copy.copy(self)
            part._starts = self._starts[place]
            return part
        return list(self.indices[(start := self._starts[place]) : start + self._size])


def row_indices(groups: Sequence[Any]) -> Sequence[Any]:
    """Of all index `groups` of a loader, and not of a slice of them."""
    return groups.indices if isinstance(groups, IndexBatches) else [*chain.from_iterable(groups)]


def index_batches(loader: DataLoader, limit: int | None = None) -> Sequence[Any]:
    """The indices of this rank's first `limit` batches, with none repeated or dropped."""
    sampler, rows = row_sampler(loader), length(loader.dataset)
    with kept_generators(loader):
        if sampler is None:
            return _listed(copy.copy(loader.batch_sampler), limit, len)
        size: int = getattr(loader.batch_sampler, "batch_size", 1)
        takes_all = isinstance(sampler, (SequentialSampler, RandomSampler)) and len(sampler) == rows
        is_random = isinstance(sampler, RandomSampler)
        if takes_all and (limit is None or limit * size >= len(sampler) or not is_random):
            return batched(loader, range(len(sampler))[: limit and limit * size])
        indices = _listed(copy.copy(sampler), limit and limit * size, lambda _: 1)
    return batched(loader, indices[: unpadded_rows(loader)])


def _listed(sampler: Any, limit: int | None, rows_of: Any) -> list[Any]:
    found, rows, is_sized = [], 0, length(sampler) is not None
    for item in islice(sampler, limit):
        found.append(item.tolist() if isinstance(item, Tensor) else item)
        if not is_sized and (rows := rows + rows_of(item)) >= UNSIZED_SAMPLER_ROWS:
            break
    return found


def batched(loader: DataLoader, indices: Sequence[Any]) -> Sequence[Any]:
    """`indices` in groups of the loader's batch size."""
    if loader.batch_sampler is None:
        return indices
    size = getattr(loader.batch_sampler, "batch_size", None) or len(index_batches(loader, 1)[0])
    return IndexBatches(indices, size)


def random_part(items: Sequence[Any], count: int, seed: int) -> Sequence[Any]:
    """`count` of `items` at random, in their order; the first ones of sorted data would mislead."""
    if len(items) <= count:
        return items
    return [items[index] for index in sorted(random.Random(seed).sample(range(len(items)), count))]


def shuffled(loader: DataLoader, groups: Any, seed: int) -> Sequence[Any]:
    """The index `groups` in random order, with their rows mixed where the loader allows."""
    by_row = loader.batch_sampler is not None and row_sampler(loader) is not None
    units = row_indices(groups) if by_row else groups
    units = [units[i] for i in drawn(torch.randperm, len(units), seed=seed, device="cpu").tolist()]
    return batched(loader, units) if by_row else units


def is_on_every_rank(first_batch: Any, ranks: Ranks) -> bool:
    """Whether all ranks begin with this very batch, and so were given the same rows."""
    digest = hashlib.sha256()
    for part in tensors(first_batch).values():
        if part.layout == torch.strided:
            digest.update(
                part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            )
    return (
        len(set(ranks.gathered(digest.digest() if tensors(first_batch) else repr(first_batch))))
        == 1
    )


def own_share(loader: Any, groups: Sequence[Any] | None, ranks: Ranks) -> Iterator[Any]:
    """The batches, or those of the index `groups`, that fall to this rank. A collective.

    Rows that every rank was given are split. Rows that are sharded already stay as they are.
    """

    def read(chosen: Sequence[Any] | None) -> Iterator[Any]:
        return batches_of(loader if chosen is None else loader_over(loader, chosen))

    if ranks.count == 1:
        return read(groups)
    batches, first, failure = read(groups and groups[:1]), [], None
    try:
        first = list(islice(batches, 1))
    except Exception as error:
        failure = error
    ranks.raise_together(failure)
    ours = slice(ranks.index, None, ranks.count) if is_on_every_rank(first, ranks) else slice(None)
    if groups is None:
        return islice(chain(first, batches), ours.start, None, ours.step)
    return read(groups[ours])


def present(batches: Iterable[Any]) -> Iterator[Any]:
    """Without the None that a collate function may give for a batch that it could not load."""
    return (batch for batch in batches if batch is not None)
